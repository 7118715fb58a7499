"""Requests and replies, between SGLang's form and the one that the script judges."""

import time
from types import SimpleNamespace
from typing import Any

from llm_parity.engines.repro.parts.judging import Request
from llm_parity.engines.repro.parts.serving import Server


def for_sglang(request: Request) -> dict[str, Any]:
    sampling = {name: value for name, value in request["sampling"].items() if name not in ("seed", "prompt_logprobs")}
    sampling["max_new_tokens"] = sampling.pop("max_tokens") + (16 if request.get("aborted") else 0)
    return {"repetition_penalty": 1, "top_k": -1} | sampling


def from_sglang(reply: dict[str, Any], request: Request) -> Any:
    """Where it samples, its log-probabilities are those after the temperature, and are left out."""
    steps = [] if request["sampling"]["temperature"] else reply["meta_info"]["output_top_logprobs"]
    logprobs = [{token: SimpleNamespace(logprob=value) for value, token, _ in step} for step in steps]
    return SimpleNamespace(outputs=[SimpleNamespace(token_ids=reply["output_ids"], logprobs=logprobs)])


def complete_on_sglang(server: Server, request: Request, model: str, salt: str) -> Any:
    time.sleep(0.02 * request.get("arrives_at", 0))
    is_adapter = any(item["id"] == model and item.get("parent") for item in server.call("/v1/models")["data"])
    body = {"input_ids": request["prompt"], "cache_salt": salt, "lora_path": model if is_adapter else None}
    body |= {"sampling_params": for_sglang(request), "return_logprob": True, "top_logprobs_num": 20}
    return from_sglang(server.call("/generate", body), request)
