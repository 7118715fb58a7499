"""Sends requests to vLLM."""

import shutil
from collections.abc import Callable
from typing import Any

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from llm_parity.engines.repro.parts.judging import Request
from llm_parity.worker.parity_worker.vllm.traffic import Arrival, run_traffic


def generate(llm: LLM, requests: list[Request], lora_for: Any = None) -> list[Any]:
    prompts = [{"prompt_token_ids": request["prompt"]} for request in requests]
    sampling = [SamplingParams(**request["sampling"], logprobs=20) for request in requests]
    return llm.generate(prompts, sampling, lora_request=lora_for and list(map(lora_for, requests)))


def generate_step_by_step(
    llm: LLM, requests: list[Request], cache_tokens: int | None, lora_for: Any = None
) -> list[Any]:
    """Let requests arrive and be aborted while others decode, with only `cache_tokens` of the KV cache free."""
    arrivals = []
    for request in requests:
        abort_after = request["sampling"]["max_tokens"] if request.get("aborted") else None
        longer = {"max_tokens": abort_after + 16} if abort_after else {}
        name, prompt = str(next(llm.request_counter)), {"prompt_token_ids": request["prompt"]}
        sampling, lora = SamplingParams(**request["sampling"] | longer, logprobs=20), lora_for and lora_for(request)
        arrivals.append(Arrival(name, prompt, sampling, lora, request.get("arrives_at", 0), abort_after))
    budgets = [request["step_tokens"] for request in requests if "step_tokens" in request]
    run_traffic(llm.llm_engine, arrivals, cache_tokens, min(budgets, default=None))
    return [arrival.output for arrival in arrivals]


def in_batches(run: Callable[..., list[Any]], llm: LLM, requests: list[Request], keep_cache: bool) -> list[Any]:
    results: dict[int, Any] = {}
    for number in sorted({request.get("batch", 0) for request in requests}):
        batch = {index: request for index, request in enumerate(requests) if request.get("batch", 0) == number}
        if not keep_cache:
            llm.reset_prefix_cache()
        results.update(zip(batch, run(llm, list(batch.values())), strict=True))
    return [results[index] for index in range(len(requests))]


def lora_request(request: Request, adapters: list[str], one_name: bool = False, overwritten: str = "") -> Any:
    if (number := request.get("adapter")) is None:
        return None
    if request.get("in_place"):
        shutil.copytree(adapters[number], overwritten, dirs_exist_ok=True, copy_function=shutil.copyfile)
        return LoRARequest("overwritten", 999, overwritten, load_inplace=True)
    return LoRARequest("adapter" if one_name else f"adapter{number}", number + 1, adapters[number])
