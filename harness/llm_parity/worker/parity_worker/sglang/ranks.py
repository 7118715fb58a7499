"""The way into each of SGLang's schedulers. Its RPC gives no value back, so each rank writes its reply to a file."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import wire
from ..probes.messages import ProbeCall, ProbeReply
from ..wire import Result
from .messages import DescribeRunner, PlanTraffic

_METHOD = "parity_call"


def call_ranks(collective_rpc: Callable[..., None], call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
    """The call goes by file too, since SGLang logs an RPC's parameters."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_text(wire.encode(call))
        collective_rpc(_METHOD, folder=folder)
        return [wire.decode(path.read_text()) for path in sorted(Path(folder).glob("reply*"))]


def answer_calls() -> None:
    """Let the schedulers of this process take those calls. Nothing else about them changes."""
    from sglang.srt.managers.scheduler import Scheduler

    handle = Scheduler.handle_rpc_request

    def handle_ours_too(scheduler: Any, request: Any) -> Any:
        return _handle(scheduler, request) if request.method == _METHOD else handle(scheduler, request)

    Scheduler.handle_rpc_request = handle_ours_too


def run_scheduler_with_probes(*args: Any, **options: Any) -> Any:
    from sglang.srt.entrypoints.engine import Engine

    answer_calls()
    return Engine.run_scheduler_process_func(*args, **options)


def _handle(scheduler: Any, request: Any) -> Any:
    import torch
    from sglang.srt.managers.io_struct import RpcReqOutput

    folder = Path(request.parameters["folder"])
    reply = _reply_to(scheduler, wire.decode((folder / "call").read_text()))
    (folder / f"reply{torch.distributed.get_rank():04}").write_text(wire.encode(reply))
    torch.distributed.barrier(scheduler.tp_cpu_group)  # Only the first rank's answer is waited for.
    return RpcReqOutput(success=True, message="")


def _reply_to(scheduler: Any, call: ProbeCall[Any]) -> ProbeReply[Any]:
    from ..probes.rank import RankProbes
    from ..probes.replies import reply_of
    from .host import SglangHost
    from .traffic import Traffic

    runner = scheduler.tp_worker.model_runner
    if isinstance(call, DescribeRunner):
        return reply_of(lambda: SglangHost(runner).describe_runner())
    if isinstance(call, PlanTraffic):
        return reply_of(lambda: setattr(scheduler, "parity_traffic", Traffic(scheduler, **vars(call))))
    if not hasattr(scheduler, "parity_probes"):
        scheduler.parity_probes = RankProbes(lambda: SglangHost(runner))
    return scheduler.parity_probes.reply_to(call)
