"""The way into each of vLLM's ranks."""

from typing import Any

from .. import wire


def call_probes(worker: Any, call: str) -> str:
    """Answer an encoded call. `collective_rpc` carries text without pickling it."""
    if not hasattr(worker, "parity_probes"):
        from ..probes.rank import RankProbes

        worker.parity_probes = RankProbes(lambda: _host_of(worker))
    return wire.encode(worker.parity_probes.reply_to(wire.decode(call)))


def _host_of(worker: Any) -> Any:
    from .host import VllmHost

    return VllmHost(worker)


class WorkerExtension:
    """For vLLM's `worker_extension_cls`. It does nothing until llm-parity calls it."""

    def parity_call(self, call: str) -> str:
        return call_probes(self, call)
