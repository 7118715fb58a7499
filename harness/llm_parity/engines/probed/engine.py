"""An engine that is imported once, in a worker. Each load is a fork of that process, and so starts clean."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from llm_parity.engines.config import EngineConfig
from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.runner import ProbedRunner
from llm_parity.engines.probed.taps import ProbedTaps
from llm_parity.engines.probed.weights import ProbedWeights
from llm_parity.engines.probed.worker_process import WorkerProcess
from llm_parity.engines.protocol import Deployment, LoadedEngine, Traits
from llm_parity.errors import InputError, SetupError
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import ApiBehaviour
from llm_parity.system import cache, hardware, secrets
from llm_parity.system.progress import Say
from llm_parity.worker.parity_worker.messages import Greeting, HashArguments, Load

_OWN_OPTIONS = {"model": "MODEL", "dtype": "--dtype", "trust_remote_code": "--trust-remote-code"}


class ProbedEngine:
    traits: ClassVar[Traits]
    title: ClassVar[str]
    """Its name as people write it."""
    behaviour = ApiBehaviour(runs_past_eos=True)

    def __init__(self, case: Case, scratch: Path, say: Say) -> None:
        self._case, self._say = case, say
        self._config = self.read_config(case.engine_args)
        self.log = scratch / "engine.log"
        self.log.touch()
        self._worker: WorkerProcess | None = None
        self._variables: dict[str, str] = {}
        self._identity = EngineIdentity(name=self.traits.name)
        self._connection: Connection | None = None
        self._loaded: LoadedEngine | None = None
        self._loaded_key, self._used = "", False

    def existing_python(self) -> str | None:
        """Return the interpreter to use, where none has to be built."""
        raise NotImplementedError

    def python(self) -> str:
        raise NotImplementedError

    def variables(self, compiled: bool) -> dict[str, str]:
        """Return the environment variables that the engine needs. They go into the report."""
        raise NotImplementedError

    def environment(self, python: str, variables: dict[str, str]) -> dict[str, str]:
        raise NotImplementedError

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        raise NotImplementedError

    def identity_of(self, greeting: Greeting) -> EngineIdentity:
        return EngineIdentity(name=self.traits.name, **vars(greeting))

    def why_streams_differ(self, deployment: Deployment) -> str | None:
        """Return why the engine's residual stream cannot be compared with transformers', if so."""
        return None

    @staticmethod
    def read_config(arguments: dict[str, Any]) -> EngineConfig:
        return EngineConfig()

    @classmethod
    def validate(cls, case: Case) -> None:
        if case.engine_python and case.engine.lower() != cls.traits.name:
            raise InputError(f"--engine {case.engine} and --engine-python each name an engine. Give one of them.")
        for name, option in _OWN_OPTIONS.items():
            if name in case.engine_args:
                raise InputError(f"The reference needs to know {name} too. Use {option}, not --engine-arg.")

    def require_ready(self, compiled: bool) -> None:
        pass

    def identity(self) -> EngineIdentity:
        return self._identity

    def identify(self, case: Case, compiled: bool) -> EngineIdentity:
        worker = self._start(self.python(), compiled, tuple(hardware.gpus()))
        return self._identity_with(worker, case.engine_args, case.timeout)

    def _identity_with(self, worker: WorkerProcess, arguments: dict[str, Any], timeout: float) -> EngineIdentity:
        identity = self.identity_of(worker.greeting(timeout))
        inherited = {name: value for name, value in identity.inherited.items() if name not in self._variables}
        hashes = worker.call(HashArguments(arguments), "reading its arguments", "inconclusive", timeout)
        return identity.but(inherited=secrets.comparable_variables(inherited), argument_hashes=hashes)

    def warm_up(self, compiled: bool) -> None:
        if len(hardware.gpus()) > self._config.gpu_count:
            return  # Which of them the case gets is not known yet.
        if self._worker is None and (python := self.existing_python()):
            with contextlib.suppress(SetupError):  # Loading reports it.
                self._start(python, compiled, tuple(hardware.gpus()))

    def _start(self, python: str, compiled: bool, gpus: tuple[str, ...]) -> WorkerProcess:
        # The GPUs are named before the import, which may start CUDA and which remembers what the first GPU can do.
        variables = self.variables(compiled) | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        if self._worker is None or not self._worker.alive or variables != self._variables:
            self._stop_worker()
            self._worker = WorkerProcess(self.title, python, self.environment(python, variables), self.log)
            self._variables = variables
        return self._worker

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        earlier, served_first = deployment.before_reload or (None, None)
        arguments = self.arguments(replace(deployment, model=earlier, revision=None) if earlier else deployment)
        content = [checkpoint.fingerprint for checkpoint in (deployment.model, *deployment.adapters)]
        key = cache.digest(arguments, content, deployment.gpus, served_first)
        if self._loaded and self._connection and self._connection.is_open and key == self._loaded_key and not fresh:
            self._connection.timeout = deployment.timeout
            return self._loaded
        self.unload()
        if self._used:
            self.log.write_bytes(b"")
        self._used = True
        worker = self._start(self.python(), deployment.compiled, deployment.gpus)
        self._identity = self._identity_with(worker, deployment.arguments, deployment.timeout).but(
            settings=secrets.redact(arguments),
            environment=secrets.redact_variables(self.variables(deployment.compiled)),
            device="cuda" if deployment.gpus else "cpu",  # A known fault may be one of loading, on one device.
        )
        adapters = [adapter.folder.as_posix() for adapter in deployment.adapters]
        call = Load(arguments, list(deployment.arguments), adapters)
        loaded = worker.call(call, "loading the checkpoint", "load-failed", deployment.timeout)
        settings = self._identity.settings | loaded.settings
        settings = {name: value for name, value in settings.items() if name not in loaded.left_out}
        self._identity = self._identity.but(device=loaded.device, compiled=loaded.compiled, settings=settings)
        self._connection = Connection(worker, deployment)
        taps = ProbedTaps(self._connection, self.why_streams_differ(deployment), loaded.compiled)
        runner = ProbedRunner(
            self._connection, self._identity, taps, self.behaviour, loaded.context, loaded.most_images
        )
        weights = ProbedWeights(self._connection, taps)
        if served_first:
            self._say("Reloading the engine's weights")
            runner.generate(served_first)  # It fills whatever the engine caches or packs at first use.
            runner.reload = weights.reload()
        self._loaded, self._loaded_key = LoadedEngine(runner, taps, weights), key
        return self._loaded

    def unload(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = self._loaded = None

    def close(self) -> None:
        self._stop_worker()

    def _stop_worker(self) -> None:
        self.unload()
        if self._worker is not None:
            self._worker.stop()
        self._worker = None
