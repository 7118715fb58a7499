"""A server that is running already, and one that the harness starts with the user's command."""

import os
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llm_parity.checkpoints.formats.quantised import KINDS
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.protocol import (
    Deployment,
    EngineFailure,
    LoadedEngine,
    Traits,
    all_errors_in_log,
    end_of_log,
    errors_in_log,
)
from llm_parity.engines.servers.client import KEY_VARIABLE, Client
from llm_parity.engines.servers.loaded import LoadedServer
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.records.finding import Verdict
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Remedies
from llm_parity.system import secrets
from llm_parity.system.processes import Child, describe_exit
from llm_parity.system.progress import Say

_REMEDIES = Remedies(
    tokenizer="Start the server with the tokenizer in {folder} (vLLM: --tokenizer; SGLang: --tokenizer-path).",
    chat_template=(
        "Start the server with the chat template in {folder} "
        "(--chat-template; Ollama: TEMPLATE and SYSTEM in the Modelfile)."
    ),
    stop_tokens="Give the server a generation_config.json whose eos_token_id is {stops}.",
    sampling_defaults="Set them in each request.",
)
# As argparse, clap, llama.cpp and `python -m` begin their complaint about a command line.
_USAGE_ERROR = re.compile(
    r"^(\S+( \w+)?: )?error: (unrecognized arguments|argument -|unexpected argument|invalid value |the following )|"
    r"^error: invalid argument: -|^error while handling argument|^\S+: No module named",
    re.MULTILINE,
)
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USAGE_STATS": "off"}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class RunningEngine:
    traits = Traits("server", formats=("as-is",), remedies=_REMEDIES, starts_it=False)

    def __init__(self, case: Case, scratch: Path, say: Say) -> None:
        self._case, self.log = case, scratch / "engine.log"
        self.log.touch()
        self._loaded: LoadedServer | None = None

    @staticmethod
    def read_config(arguments: dict[str, Any]) -> EngineConfig:
        return EngineConfig()

    @staticmethod
    def validate(case: Case) -> None:
        try:
            url = urlsplit(case.engine)
            valid = url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InputError("--engine is not a valid URL. Write it as http://127.0.0.1:8000.")
        if url.username or url.password or url.query:
            raise InputError(f"The engine's URL goes into the report, so it cannot hold a key. Set {KEY_VARIABLE}.")
        if case.engine_args or case.engine_env or case.engine_python:
            raise InputError("A running server is checked as it stands. Leave out --engine-arg, -env and -python.")

    def require_ready(self, compiled: bool) -> None:
        pass

    def warm_up(self, compiled: bool) -> None:
        pass

    def identity(self) -> EngineIdentity:
        return self._loaded.identity if self._loaded else EngineIdentity(name=self.traits.name)

    def identify(self, case: Case, compiled: bool) -> EngineIdentity:
        return EngineIdentity(name=self.traits.name)

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        self.close()
        self._loaded = LoadedServer(self._case.engine, deployment, self._case.served_model, {"url": self._case.engine})
        return LoadedEngine(self._loaded)

    def close(self) -> None:
        self.unload()

    def unload(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
        self._loaded = None


class LaunchedEngine(RunningEngine):
    traits = Traits(
        "launched",
        formats=("as-is", "safetensors", "sharded", "bin", "bnb-nf4", "bnb-int8"),
        on_request=("lora", "gguf", "gguf-q8_0", "gguf-q4_0", *KINDS),
        remedies=_REMEDIES,
    )

    @staticmethod
    def validate(case: Case) -> None:
        command = case.launch or ""
        try:
            shlex.split(command)
        except ValueError as error:
            raise InputError(f"--launch cannot be read as a command: {error}.") from None
        needed = ["{model}", "{port}", *(["{adapter}"] if case.format == "lora" else [])]
        if absent := [name for name in needed if name not in command]:
            raise InputError(f"--launch needs the placeholder {absent[0]}, as in 'serve {{model}} --port {{port}}'.")
        if case.engine_args or case.engine_python:
            raise InputError("With --launch, put the engine's arguments and interpreter in the command itself.")

    def command(self, deployment: Deployment, port: int) -> list[str]:
        """Return the command's words. No shell reads it, so a model's name stays one argument."""
        adapter = deployment.adapters[0].source if deployment.adapters else ""
        values = {"{port}": str(port), "{dtype}": deployment.dtype, "{adapter}": adapter}
        words = shlex.split(self._case.launch or "")
        for name, value in {**values, "{model}": deployment.model.source}.items():
            words = [word.replace(name, value) for word in words]
        return words

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        self.close()
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        command, url = self.command(deployment, port), f"http://127.0.0.1:{port}"
        environment = {**os.environ, **_QUIET, **_LOOPBACK, **self._case.engine_env}
        if deployment.gpus:
            environment |= {"CUDA_VISIBLE_DEVICES": ",".join(deployment.gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        with self.log.open("wb") as log:
            child = Child(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

        def post_mortem() -> EngineFailure | None:
            if (code := child.process.poll()) is None:
                return None
            return EngineFailure("crashed", f"The server {describe_exit(code)}. {errors_in_log(self.log)}")

        try:
            self._wait(child, url, deployment.timeout)
            settings = {"command": secrets.redact_command(shlex.join(command).replace(str(port), "{port}"))}
            self._loaded = LoadedServer(url, deployment, self._case.served_model, settings, post_mortem, child.stop)
        except BaseException:
            child.stop()
            raise
        return LoadedEngine(self._loaded)

    def _wait(self, child: Child, url: str, timeout: float) -> None:
        client, deadline = Client(url, timeout), time.monotonic() + timeout
        try:
            # While it loads, a server refuses connections or answers 503.
            while (client.status("/health") or 503) >= 500:
                if (code := child.process.poll()) is not None:
                    message = f"The server {describe_exit(code)} before it was ready. {errors_in_log(self.log)}"
                    verdict: Verdict = "inconclusive" if _USAGE_ERROR.search(end_of_log(self.log)) else "load-failed"
                    raise EngineFailure.judged(verdict, message, all_errors_in_log(self.log))
                if time.monotonic() > deadline:
                    raise EngineFailure("load-failed", f"The server was not ready in {timeout:g} s. Raise --timeout?")
                time.sleep(0.2)
        finally:
            client.close()
