"""The probes, for an engine that the user starts."""

import importlib
import sys
from pathlib import Path
from typing import Any

_WORKER = str(Path(__file__).parents[1] / "worker")


def worker_module(name: str) -> Any:
    """They import each other by bare names, since they also run where this package is not installed."""
    if _WORKER not in sys.path:
        sys.path.append(_WORKER)
    return importlib.import_module(name)


def call_probes(worker: Any, name: str, arguments: dict[str, Any]) -> Any:
    if not hasattr(worker, "parity_probes"):
        worker.parity_probes = probes = worker_module("parity_probes").Probes()
        probes.parity_host = lambda: worker_module("parity_vllm_host").VllmHost(worker)
    return worker.parity_probes.parity_call(name, arguments)


class WorkerExtension:
    """For vLLM's `worker_extension_cls`. It does nothing until `check_live` calls it."""

    def parity_call(self, name: str, arguments: dict[str, Any]) -> Any:
        return call_probes(self, name, arguments)
