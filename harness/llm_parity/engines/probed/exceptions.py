"""Where vLLM's modules mean something else than transformers' of the same name, and nothing in them shows it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def why_streams_differ(config: dict[str, Any], dtype: str) -> str | None:
    text = config.get("text_config") or config
    if dtype == "float16" and "kv_lora_rank" in text and text.get("routed_scaling_factor") not in (None, 1):
        return "in float16, vLLM scales this model's residual stream down so that it does not overflow"
    return None


def as_in_files(tensor: str, leaf: str | None, values: torch.Tensor) -> torch.Tensor:
    """Mamba's files have the logarithm of the decay, and vLLM keeps the decay itself."""
    return (-values).log() if tensor.endswith(".A_log") and leaf == "A" else values
