"""vLLM's Python class, behind the engine protocol."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from llm_parity.engines.protocol import Deployment, EngineFailure, Traits
from llm_parity.engines.vllm import environments, settings, toolchain
from llm_parity.engines.vllm.loaded import LoadedVllm
from llm_parity.engines.vllm.worker_process import WorkerProcess
from llm_parity.errors import InputError, SetupError
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Remedies
from llm_parity.system import cache, hardware, secrets
from llm_parity.system.progress import Say

_SHORTER_CONTEXT = re.compile(r"greater than the derived max_model_len \(\w+=(\d+)")
_OWN_OPTIONS = {"model": "MODEL", "dtype": "--dtype", "trust_remote_code": "--trust-remote-code"}


class VllmEngine:
    """Imports vLLM once. Each load is a fork of that process, and so starts clean."""

    traits = Traits(
        "vllm",
        formats=("as-is", "safetensors", "sharded", "bin", "bnb-nf4", "bnb-int8", "bnb-inflight", "lora"),
        remedies=Remedies(
            tokenizer="Serve with --tokenizer {folder} (here: --engine-arg tokenizer={folder}).",
            chat_template="Serve with --tokenizer {folder}, or give its template with --chat-template.",
            stop_tokens="Serve with --generation-config naming a folder whose generation_config.json has "
            "eos_token_id {stops}, or send stop_token_ids with each request.",
            sampling_defaults="They come from generation_config.json: --generation-config vllm turns that off.",
        ),
        taps=True,
        forced_tokens=True,
        scheduler=True,
        sets_dtype=True,
        scriptable=True,
        reads_gguf=False,
        free_gpu_share=settings.FREE_GPU_SHARE,
    )

    def __init__(self, case: Case, scratch: Path, say: Say) -> None:
        self._case, self._say = case, say
        self.log = scratch / "engine.log"
        self.log.touch()
        self._worker: WorkerProcess | None = None
        self._variables: dict[str, str] = {}
        self._identity = EngineIdentity(name="vllm")
        self._loaded: LoadedVllm | None = None
        self._loaded_key, self._used = "", False
        self._toolchain: toolchain.Toolchain | None = None

    @staticmethod
    def validate(case: Case) -> None:
        if case.engine_python and case.engine.lower() != "vllm":
            raise InputError(f"--engine {case.engine} and --engine-python each name an engine. Give one of them.")
        environments.requirement(case.engine)
        for name, option in _OWN_OPTIONS.items():
            if name in case.engine_args:
                raise InputError(f"The reference needs to know {name} too. Use {option}, not --engine-arg.")

    def identity(self) -> EngineIdentity:
        return self._identity

    def identify(self, timeout: float) -> EngineIdentity:
        python = environments.python_for(self._case, self._say)
        return _identity_of(self._start(python, self._case.is_compiled, tuple(hardware.gpus())), timeout)

    def require_ready(self, compiled: bool) -> None:
        if not hardware.gpus():
            return
        case = self._case
        if self._toolchain is None:
            if python := environments.existing_python(case):
                self._toolchain = toolchain.of_interpreter(python, case.engine_env)
            else:
                cuda = environments.cuda_of(environments.requirement(case.engine))
                self._toolchain = toolchain.once_installed(cuda, case.engine_env)
        if problems := toolchain.problems(self._toolchain, compiled, case.engine_env):
            raise SetupError(" ".join(problems))

    def warm_up(self, compiled: bool) -> None:
        if len(hardware.gpus()) > self._case.gpu_count:
            return  # Which of them the case gets is not known yet.
        if self._worker is None and (python := environments.existing_python(self._case)):
            with contextlib.suppress(SetupError):  # Loading reports it.
                self._start(python, compiled, tuple(hardware.gpus()))

    def _settings(self, compiled: bool) -> dict[str, str]:
        return settings.environment(compiled, self._case.ranks, bool(hardware.gpus())) | self._case.engine_env

    def _start(self, python: str, compiled: bool, gpus: tuple[str, ...]) -> WorkerProcess:
        # The GPUs are named before the import, which may start CUDA and which remembers what the first GPU can do.
        variables = self._settings(compiled) | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        if self._worker is None or not self._worker.alive or variables != self._variables:
            self.close()
            environment = {**os.environ, **variables}
            if python.startswith(str(cache.area("engines"))):
                environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Without bytecode, every import takes twice as long.
                # Releases that share a cache evict each other's notes on architectures, which take 10 s to make.
                environment.setdefault("VLLM_CACHE_ROOT", str(Path(python).parents[1] / "cache"))
            self._worker, self._variables = WorkerProcess(python, environment, self.log), variables
        return self._worker

    def load(self, deployment: Deployment, fresh: bool) -> LoadedVllm:
        """vLLM takes a model's context from more places than its config. A length of our choosing is not its fault."""
        try:
            return self._load(deployment, fresh)
        except EngineFailure as failure:
            named = _SHORTER_CONTEXT.search(str(failure))
            if not named or "max_model_len" in deployment.arguments:
                raise
            context = int(named[1])
        if context < deployment.least_length:
            text = f"vLLM gives this model a context of {context:,}, and the prompts need {deployment.least_length:,}."
            raise EngineFailure(
                "inconclusive", f"{text} Give --engine-arg max_model_len={context}, to cut them to fit."
            )
        return self._load(replace(deployment, max_length=context), fresh)

    def _load(self, deployment: Deployment, fresh: bool) -> LoadedVllm:
        arguments = settings.arguments(deployment)
        content = [checkpoint.fingerprint for checkpoint in (deployment.model, *deployment.adapters)]
        key = cache.digest(arguments, content, deployment.gpus)
        if self._loaded is not None:
            if self._loaded.is_open and key == self._loaded_key and not fresh:
                self._loaded.timeout = deployment.timeout
                return self._loaded
            self.unload()
        if self._used:
            self.log.write_bytes(b"")
        self._used = True
        if deployment.gpus and deployment.adapters and deployment.dtype == "float32":
            raise EngineFailure("unsupported", "vLLM's LoRA kernels for GPUs need 16 bits. Use --dtype bfloat16.")
        worker = self._start(environments.python_for(self._case, self._say), deployment.compiled, deployment.gpus)
        self._identity = _identity_of(worker, deployment.timeout).but(
            settings=secrets.redact(arguments),
            environment=secrets.redact_variables(self._settings(deployment.compiled)),
        )
        loaded = worker.call(
            "load",
            "loading the checkpoint",
            "load-failed",
            deployment.timeout,
            arguments=arguments,
            adapters=[adapter.folder.as_posix() for adapter in deployment.adapters],
        )
        self._identity = self._identity.but(device=loaded["device"], compiled=loaded["compiled"])
        self._loaded, self._loaded_key = LoadedVllm(worker, self._identity, deployment), key
        return self._loaded

    def unload(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
        self._loaded = None

    def close(self) -> None:
        self.unload()
        if self._worker is not None:
            self._worker.stop()
        self._worker = None


def _identity_of(worker: WorkerProcess, timeout: float) -> EngineIdentity:
    found = worker.greeting(timeout)
    return EngineIdentity(name="vllm", **{**found, "build": environments.BUILDS.get(found["build"], found["build"])})
