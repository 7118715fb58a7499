"""Where vLLM's modules mean something else than transformers' of the same name, and nothing in them shows it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


_RENAMED = {".A_log": "A", ".router.layer.weight": "gate.weight", ".expert_bias": "e_score_correction_bias"}


def other_endings(tensor: str) -> list[str]:
    """For tensors that some of vLLM's loaders rename in code, and not in a table that can be read."""
    return [new for old, new in _RENAMED.items() if tensor.endswith(old)]


def why_streams_differ(config: dict[str, Any], dtype: str) -> str | None:
    text = config.get("text_config") or config
    if dtype == "float16" and "kv_lora_rank" in text and text.get("routed_scaling_factor") not in (None, 1):
        return "in float16, vLLM scales this model's residual stream down so that it does not overflow"
    return None


def is_transformed(tensor: str, leaf: str | None) -> bool:
    """Mamba's files have the logarithm of the decay, and vLLM keeps the decay itself."""
    return tensor.endswith(".A_log") and leaf == "A"


def as_in_files(tensor: str, leaf: str | None, values: torch.Tensor) -> torch.Tensor:
    return (-values).log() if is_transformed(tensor, leaf) else values
