"""A server that is running already, and one that the harness starts with the user's command."""

import contextlib
import re
import shlex
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from llm_parity.checkpoints.formats.quantised import KINDS
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.protocol import Deployment, EngineFailure, LoadedEngine, Traits
from llm_parity.engines.servers import command
from llm_parity.engines.servers.client import KEY_VARIABLE
from llm_parity.engines.servers.loaded import LoadedServer
from llm_parity.engines.servers.process import ServerProcess, claimed, free_port
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Remedies
from llm_parity.system import secrets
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
Server = TypeVar("Server", bound=LoadedServer)
BOUND_TO_LOOPBACK = "The command would be open to the network. For the check, it was bound to loopback."


class RunningEngine:
    traits = Traits(
        "server", formats=("as-is",), remedies=_REMEDIES, is_server=True, starts_it=False, takes_images=True, pools=True
    )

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
        return LoadedEngine(self._loaded, api=self._loaded)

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
        is_server=True,
        takes_images=True,
        pools=True,
    )

    def __init__(self, case: Case, scratch: Path, say: Say) -> None:
        super().__init__(case, scratch, say)
        self._running = contextlib.ExitStack()

    @staticmethod
    def validate(case: Case) -> None:
        if case.format == "lora" and "{adapter}" not in (case.launch or ""):
            raise InputError("--format lora makes an adapter, so --launch needs the placeholder {adapter} for it.")
        if case.engine_args or case.engine_python:
            raise InputError("With --launch, put the engine's arguments and interpreter in the command itself.")
        words = command.words_of(case.launch or "")
        if not case.launch_args and "{port}" not in (case.launch or "") and not command.port_of(words):
            raise InputError(
                "--launch names no port. Add the server's flag for it, as in --port 8000 or --port {port}."
            )

    def command(self, deployment: Deployment, port: int) -> list[str]:
        return filled(command.words_of(self._case.launch or ""), deployment, port)

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        server = self._launch(deployment, LoadedServer, self._case.engine_env)
        return LoadedEngine(server, api=server)

    def _launch(self, deployment: Deployment, kind: type[Server], variables: dict[str, str]) -> Server:
        self.unload()
        launch = self._case.launch
        fixed = command.port_of(command.words_of(launch)) if launch and "{port}" not in launch else None
        if fixed and not self._running.enter_context(claimed(fixed)):
            raise EngineFailure("inconclusive", f"The port {fixed} is in use. Free it, or write {{port}} in its place.")
        port = fixed or free_port()
        asked = self.command(deployment, port)
        words = command.on_loopback(asked)
        server = ServerProcess(words, port, variables, self._case.launch_folder, deployment, self.log)
        self._running.callback(server.stop)
        settings, key = {"command": shown(words, port)}, command.value_of(words, "--api-key")
        self._loaded = loaded = kind(server.url, deployment, self._case.served_model, settings, server.post_mortem, key)
        loaded.notes += [BOUND_TO_LOOPBACK] if words != asked else []
        return loaded

    def unload(self) -> None:
        super().unload()
        self._running.close()


def filled(words: list[str], deployment: Deployment, port: int | str) -> list[str]:
    """Fill in the placeholders. No shell reads the words, so a model's name stays one argument."""
    adapter = deployment.adapters[0].source if deployment.adapters else ""
    values = {"{port}": str(port), "{dtype}": deployment.dtype, "{adapter}": adapter}
    for name, value in {**values, "{model}": deployment.model.source}.items():
        words = [word.replace(name, value) for word in words]
    return words


def shown(words: list[str], port: int) -> str:
    """Return a command for the report. Its port changes from run to run."""
    return secrets.redact_command(re.sub(rf"\b{port}\b", "{port}", shlex.join(words)))
