"""Starts SGLang, and sends it requests. Its scheduler is another process, which runs this script's functions too."""

import json
import shutil
import uuid
from functools import partial
from typing import Any

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler

from llm_parity.engines.repro.parts.judging import Request
from llm_parity.engines.repro.parts.replaying import Recording
from llm_parity.engines.sglang.repro.requests import for_sglang, from_sglang
from llm_parity.worker.parity_worker.sglang.traffic import Traffic


def run_scheduler(*args: Any, **options: Any) -> Any:
    setattr(Scheduler, "handle_rpc_request", handle_call)  # noqa: B010
    return Engine.run_scheduler_process_func(*args, **options)


def handle_call(scheduler: Any, request: Any) -> Any:
    if request.method == "traffic":
        Traffic(scheduler, **json.loads(request.parameters["plan"]))
    else:
        runner = scheduler.tp_worker.model_runner
        recording = Recording(runner.model, request.parameters["module"])
        runner.forward = partial(recorded_step, runner.forward, recording, request.parameters["file"])
    return RpcReqOutput(success=True, message="")


def recorded_step(forward: Any, recording: Recording, file: str, batch: Any, **options: Any) -> Any:
    recording.positions.append(batch.positions.cpu().clone())
    output = forward(batch, **options)
    torch.save(vars(recording), file)
    return output


class EngineWithCalls(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)


class RecordingInScheduler:
    def __init__(self, llm: Engine, module: str, file: str) -> None:
        self.file = file
        llm.collective_rpc("record", module=module, file=file)

    def __getattr__(self, name: str) -> Any:
        return torch.load(self.file, weights_only=True)[name]


def generate(llm: Engine, requests: list[Request], keep_cache: bool, retracts: bool, lora_for: Any = None) -> list[Any]:
    results: dict[int, Any] = {}
    for number in sorted({request.get("batch", 0) for request in requests}):
        batch = {index: request for index, request in enumerate(requests) if request.get("batch", 0) == number}
        if not keep_cache:
            llm.flush_cache()
        named = {uuid.uuid4().hex: request for request in batch.values()}
        adapters = [lora_for and lora_for(llm, request) for request in batch.values()]
        plan = {
            "arrivals": {name: request.get("arrives_at", 0) for name, request in named.items()},
            "aborted_after": {name: one["sampling"]["max_tokens"] for name, one in named.items() if "aborted" in one},
            "step_tokens": min((one["step_tokens"] for one in named.values() if "step_tokens" in one), default=None),
        }
        llm.collective_rpc("traffic", plan=json.dumps(plan | {"retracts": retracts, "seed": 0}))
        replies = llm.generate(
            input_ids=[request["prompt"] for request in batch.values()],
            sampling_params=list(map(for_sglang, batch.values())),
            rid=list(named),
            lora_path=adapters if any(adapters) else None,
            return_logprob=True,
            top_logprobs_num=20,
        )
        results.update(zip(batch, map(from_sglang, replies, batch.values()), strict=True))
    return [results[index] for index in range(len(requests))]


def adapter_name(llm: Engine, request: Request, adapters: list[str], one_name: bool, overwritten: str) -> str | None:
    if (number := request.get("adapter")) is None or not one_name:
        return None if number is None else f"adapter{number}"
    folder = adapters[number]
    if request.get("in_place"):
        folder = shutil.copytree(folder, overwritten, dirs_exist_ok=True, copy_function=shutil.copyfile)
    llm.unload_lora_adapter("adapter")
    llm.load_lora_adapter("adapter", folder)
    return "adapter"
