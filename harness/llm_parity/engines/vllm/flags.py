"""Reads the user's arguments for vLLM into an `EngineConfig`."""

from typing import Any

from llm_parity.engines.config import EngineConfig, positive

_UNQUANTISED_CACHES = ("auto", "bfloat16", "float16")
_SHRINK_WEIGHTS = {"cpu_offload_gb", "offload_group_size", "quantization", "hf_overrides"}
_NAME_ADAPTERS = {"enable_lora", "lora_modules"}


def read_config(arguments: dict[str, Any]) -> EngineConfig:
    """Read the flags. A value of the wrong type counts as not given, and vLLM refuses it later."""
    ranks, stages, replicas = (
        positive(arguments.get(f"{kind}_parallel_size")) or 1 for kind in ("tensor", "pipeline", "data")
    )
    eager, quantisation = arguments.get("enforce_eager"), arguments.get("quantization")
    kv_dtype, share = arguments.get("kv_cache_dtype", "auto"), arguments.get("gpu_memory_utilization")
    speculative = arguments.get("speculative_config")
    details = speculative if isinstance(speculative, dict) else {}
    return EngineConfig(
        ranks=ranks,
        replicas=replicas,
        gpu_count=ranks * stages * replicas,
        compiled=None if eager is None else eager is False,
        context=positive(arguments.get("max_model_len")),
        quantisation=None if quantisation in (None, "bitsandbytes") else str(quantisation),
        bnb_inflight=quantisation == "bitsandbytes",
        quantised_kv_dtype=None if kv_dtype in _UNQUANTISED_CACHES else str(kv_dtype),
        speculative_method=str(details.get("method", "draft_model")) if speculative else None,
        speculative_tokens=positive(details.get("num_speculative_tokens")) or 0,
        gpu_memory_share=share if isinstance(share, float) else None,
        may_shrink_weights=bool(_SHRINK_WEIGHTS & arguments.keys()),
        pools=arguments.get("runner") == "pooling",
        lora_flags={name: value for name, value in arguments.items() if "lora" in name and name not in _NAME_ADAPTERS},
    )
