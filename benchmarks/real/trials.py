"""The requests that take vLLM down a fault's path, and the weights that transformers should hold for them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.real.alone import Ask, Trial
from benchmarks.real.fault import RealFault
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import quantised, seeded_adapter
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS, PASSAGE
from suites.variants import shallow

STOP_STRINGS = ["he", "an"]
REPLY_TOKENS = 48
_CHUNK = 64
_CHAT = [{"role": "user", "content": "What is the capital of France?"}]
_QUICK_START = {"enforce_eager": True, "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.2}
_BELOW_BFLOAT16_NOISE = {
    "exact-gelu",
    "no-attention-soft-cap",
    "yarn-range-rounded",
    "router-bias-in-weights",
    "lone-chunk-loses-state",
}


@dataclass(frozen=True)
class Setting:
    model: str
    batches: list[list[Ask]]
    arguments: dict[str, Any]
    original: str
    """The unquantised checkpoint, which transformers loads."""
    rounded: Callable[[torch.Tensor], torch.Tensor] | None
    """What quantising does to a projection."""

    def trial(self, options: dict[str, Any]) -> Trial:
        return Trial({"model": self.model, **self.arguments, **options.get("engine_arg", {})}, self.batches)


def setting_for(fault: RealFault) -> Setting:
    model, adapter = _model_and_adapter(fault)
    batches = _batches(fault, AutoTokenizer.from_pretrained(model), adapter)
    longest = max(len(ask.prompt) for batch in batches for ask in batch)
    dtype = "float32" if fault.name in _BELOW_BFLOAT16_NOISE else "bfloat16"
    arguments = _QUICK_START | {"dtype": dtype, "max_model_len": longest + 128, "language_model_only": True}
    if adapter:
        arguments["enable_lora"] = True
    if fault.hint.get("scenario") == "chunked-prefill":
        arguments |= {"enable_chunked_prefill": True, "max_num_batched_tokens": _CHUNK, "max_num_seqs": _CHUNK}
    if fault.options.get("format") == "bnb-inflight":
        arguments["quantization"] = "bitsandbytes"
    original = str(shallow()) if fault.name == "gptq-v2-read-as-v1" else model
    return Setting(model, batches, arguments, original, _ROUNDING.get(fault.name))


def _model_and_adapter(fault: RealFault) -> tuple[str, str | None]:
    model = str(fault.model())
    if (config := Path(model) / "adapter_config.json").exists():
        return json.loads(config.read_text())["base_model_name_or_path"], model
    if fault.options.get("format") == "lora":
        return model, str(seeded_adapter(find(model), 0, lambda message: None).folder)
    return model, None


def _batches(fault: RealFault, tokenizer: Any, adapter: str | None) -> list[list[Ask]]:
    texts = fault.hint.get("prompts") or [prompt.prompt for prompt in DEFAULT_PROMPTS]
    asks = [Ask(tokenizer.encode(text), adapter) for text in texts]
    match fault.hint.get("scenario"):
        case "long":
            return [[Ask(tokenizer.encode(PASSAGE * 6)[:1536])]]
        case "chunked-prefill":
            # A seeded state fades within a few tokens, so the prompt ends just after its first chunk.
            return [[Ask(asks[-1].prompt[: _CHUNK + 2])]]
        case "batch":
            return [asks, *([ask] for ask in asks)]
        case "prefix-cache":
            return [[asks[-1]], [Ask(asks[-1].prompt)]]
        case "sampled":
            cold = Ask(asks[0].prompt, sampling={"max_tokens": REPLY_TOKENS, "temperature": 0.01, "seed": 0})
            return [[cold, Ask(asks[1].prompt, sampling={"max_tokens": REPLY_TOKENS, "ignore_eos": True})]]
        case "chat":
            return [[Ask(_CHAT, sampling={"max_tokens": REPLY_TOKENS})]]
        case "stop":
            return [[Ask(ask.prompt, sampling={"max_tokens": REPLY_TOKENS, "stop": STOP_STRINGS}) for ask in asks]]
    return [asks]


def _through_nf4(weight: torch.Tensor) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.bfloat16(), compress_statistics=True, quant_type="nf4"))


_ROUNDING: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "bnb-shard-offsets": _through_nf4,
    "gptq-v2-read-as-v1": lambda weight: quantised.quantise("gptq", weight, group=64)[1],
    "online-fp8-drops-bias": lambda weight: quantised.quantise("fp8", weight, group=0)[1],
}
