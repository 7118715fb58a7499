"""Does the engine serve the model that transformers runs, and if not, where do they part?

The names in `__all__` are the public interface. Submodules are internal.
"""

from typing import TYPE_CHECKING, Any

from llm_parity.errors import InputError

if TYPE_CHECKING:
    from llm_parity.api import check, check_live, history, load_report
    from llm_parity.worker.parity_worker.sglang.engine import SglangEngine
    from llm_parity.worker.parity_worker.vllm.extension import WorkerExtension

__version__ = "0.1.0"
__all__ = ["InputError", "SglangEngine", "WorkerExtension", "check", "check_live", "history", "load_report"]
_IN_THE_WORKER = {
    "SglangEngine": ".worker.parity_worker.sglang.engine",
    "WorkerExtension": ".worker.parity_worker.vllm.extension",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `parity --help` and other projects' pytest runs import nothing heavy.
    if name in __all__:
        from importlib import import_module

        return getattr(import_module(_IN_THE_WORKER.get(name, ".api"), __name__), name)
    raise AttributeError(f"module 'llm_parity' has no attribute {name!r}")
