"""Keeps one engine alive from case to case, with the GPUs that it has reserved."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from llm_parity.engines import registry
from llm_parity.engines.protocol import Deployment, Engine, EngineFailure, LoadedEngine
from llm_parity.errors import InputError, SetupError
from llm_parity.pipeline.planning import preflight
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import cache, hardware
from llm_parity.system.progress import Say


class EngineHolder:
    """Cases with the same `engine_key` share an engine. Another key closes it, so only one is alive at a time."""

    def __init__(self, say: Say, before_gpus_are_released: Callable[[], None]) -> None:
        self._say, self._before_gpus_are_released = say, before_gpus_are_released
        self._engine: Engine | None = None
        self._engine_key = ""
        self._resources = contextlib.ExitStack()
        self._reservation = contextlib.ExitStack()
        self.gpus: tuple[str, ...] = ()
        self._gpu_need: hardware.GpuNeed | None = None
        self._last_gpus: tuple[str, ...] = ()
        self._must_load_again = False

    def get(self, case: Case) -> Engine:
        key = engine_key(case)
        if self._engine is None or key != self._engine_key:
            self.close()
            self._engine = registry.create(case, self._resources.enter_context(cache.scratch()), self._say)
            self._engine_key = key
            self._resources.callback(self._engine.close)
        return self._engine

    def warm_up(self, case: Case) -> None:
        """Start importing the engine, and return at once."""
        self.get(case).warm_up(_is_compiled(case))

    def require_ready(self, case: Case) -> None:
        """Raise SetupError where the case could not run on this machine as it is now."""
        if need := preflight.gpu_need(case):
            self.get(case).require_ready(_is_compiled(case))
            hardware.require_free_gpus(need)

    def identify(self, case: Case) -> EngineIdentity:
        """Return the identity of the engine that would run the case now, or only its name if it does not start."""
        try:
            return self.get(case).identify(case, _is_compiled(case))
        except (EngineFailure, SetupError, InputError):
            return EngineIdentity(name=registry.engine_name(case))

    def load(self, case: Case, deployment: Deployment, fresh: bool = False) -> LoadedEngine:
        """Reserve GPUs and load the model. Unless `fresh`, one that is loaded already may be returned."""
        engine, need = self.get(case), preflight.gpu_need(case)
        if self.gpus and need != self._gpu_need:
            self.release()
        if need and not self.gpus:
            self._say("Waiting for a free GPU")
            # With the same GPUs as last time, the engine need not be imported again.
            self.gpus = tuple(self._reservation.enter_context(hardware.reserve_gpus(need, self._last_gpus)))
            self._gpu_need, self._last_gpus = need, self.gpus
        self._say("Loading the engine")
        fresh = fresh or self._must_load_again
        self._must_load_again = False
        return engine.load(replace(deployment, gpus=self.gpus), fresh)

    def distrust_loaded_model(self) -> None:
        """Make the next `load` a fresh one."""
        self._must_load_again = True

    def release(self) -> None:
        """Unload the model and give its GPUs back. The imported engine stays."""
        if self._engine is not None:
            self._engine.unload()
        if self.gpus:
            self._before_gpus_are_released()
        self._reservation.close()
        self.gpus = ()

    def close(self) -> None:
        """End the engine's process. The next case starts a new one."""
        self.release()
        self._engine = None
        self._resources.close()


def engine_key(case: Case) -> str:
    """Return a key that is equal for cases that one engine process can serve."""
    settings = (case.engine, case.engine_python, case.engine_env, case.launch, case.launch_folder, case.served_model)
    return cache.digest(*settings, registry.config_of(case).ranks, case.no_install)


def _is_compiled(case: Case) -> bool:
    return bool(registry.config_of(case).compiled)
