"""Where vLLM's modules mean something else than transformers' of the same name, and nothing in them shows it."""

from typing import Any


def why_streams_differ(config: dict[str, Any], dtype: str) -> str | None:
    text = config.get("text_config") or config
    if dtype == "float16" and "kv_lora_rank" in text and text.get("routed_scaling_factor") not in (None, 1):
        return "in float16, vLLM scales this model's residual stream down so that it does not overflow"
    return None
