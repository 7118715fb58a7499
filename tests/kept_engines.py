"""Keeps vLLM imported from one session to the next, since importing it takes longer than most tests.

Each load is a fork of that import, so a test still gets a clean engine. Only one of them has a model loaded.
"""

import os

from llm_parity.engines import registry
from llm_parity.pipeline.engine_holder import engine_key
from llm_parity.system import hardware

_MOST_KEPT = 3
_OF_ONE_TEST = ("PYTEST_CURRENT_TEST", "PARITY_DEBUG")
_create = registry.create


class KeptEngines:
    def __init__(self, new_folder):
        self._new_folder, self._idle = new_folder, {}

    def create(self, case, scratch, say):
        if case.engine != "vllm" or case.engine_python or case.launch or hardware.gpus() or _has_own_code(case):
            return _create(case, scratch, say)
        inherited = sorted((name, value) for name, value in os.environ.items() if name not in _OF_ONE_TEST)
        key = engine_key(case), str(inherited), os.getcwd()
        engine = self._idle.pop(key, None) or _create(case, self._new_folder(), say)
        engine._case, engine._say = case, say
        engine.close = lambda: self._keep(key, engine)
        return engine

    def _keep(self, key, engine):
        engine.unload()
        if key in self._idle:
            self._idle.pop(key)._stop_worker()
        self._idle[key] = engine
        if len(self._idle) > _MOST_KEPT:
            self._idle.pop(next(iter(self._idle)))._stop_worker()

    def close(self):
        while self._idle:
            self._idle.popitem()[1]._stop_worker()


def _has_own_code(case):
    """A test may change such code between two imports."""
    paths = case.engine_env.get("PYTHONPATH", "").split(os.pathsep)
    return any(path and not path.startswith(os.path.dirname(__file__)) for path in paths)
