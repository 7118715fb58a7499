"""How a model is laid out in a GGUF file: tensor names, row order and metadata."""

from __future__ import annotations

import math
from types import ModuleType
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.errors import InputError

if TYPE_CHECKING:
    import torch

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


def library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise InputError("GGUF files need the gguf package: install llm-parity with its extra `gguf`.") from None
    return gguf


def architecture(model: Checkpoint) -> str:
    return ARCHITECTURES[model.config["model_type"]]


def tensor_names(model: Checkpoint, written_as: str | None = None) -> dict[str, str]:
    """Return GGUF's name for each tensor of the model that has one. `written_as` is a file's own architecture."""
    gguf, wanted = library(), ARCHITECTURES.get(model.config["model_type"], written_as)
    if (kind := next((kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == wanted), None)) is None:
        raise InputError(f"The package gguf does not know the architecture {str(wanted)[:40]!r}. Upgrade it.")
    table = gguf.get_tensor_name_map(kind, model.layout.depth if model.layout else model.config["num_hidden_layers"])
    names = {}
    for name in model.expected:
        loaded = model.layout.module_name(name) if model.layout else name
        spellings = (name, loaded, loaded.replace("language_model.", ""))
        names[name] = next(filter(None, (table.get_name(one, (".weight", ".bias")) for one in spellings)), None)
    return {name: other for name, other in names.items() if other}


def permuted_heads(model: Checkpoint, name: str) -> int | None:
    """Return the number of heads whose rows GGUF reorders, if any.

    llama.cpp's Llama rotates neighbouring rows where transformers rotates halves, so these rows are reordered.
    """
    heads = model.config["num_attention_heads"]
    counts = {"q_proj": heads, "k_proj": model.config.get("num_key_value_heads") or heads}
    return counts.get(name.split(".")[-2]) if architecture(model) == "llama" else None


def to_gguf_order(model: Checkpoint, name: str, tensor: torch.Tensor) -> torch.Tensor:
    heads = permuted_heads(model, name)
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else tensor


def from_gguf_order(model: Checkpoint, name: str, tensor: torch.Tensor) -> torch.Tensor:
    heads = permuted_heads(model, name)
    return tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else tensor


def rope_base(model: Checkpoint) -> float:
    return float(model.rope.get("rope_theta") or model.config.get("rope_theta") or 10000)


def _head_size(model: Checkpoint) -> int:
    return int(model.expected["model.layers.0.self_attn.q_proj.weight"][0] // model.config["num_attention_heads"])


def metadata(model: Checkpoint) -> dict[str, Any]:
    """Return the keys that decide what llama.cpp computes."""
    config, size = model.config, _head_size(model)
    values: dict[str, Any] = {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config.get("num_key_value_heads") or config["num_attention_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": size,
        "rope.freq_base": rope_base(model),
    }
    if (scaling := model.rope.get("rope_type")) in ("linear", "yarn"):
        values |= {"rope.scaling.type": scaling, "rope.scaling.factor": float(model.rope["factor"])}
        if original := model.rope.get("original_max_position_embeddings"):
            values["rope.scaling.original_context_length"] = original
    return {f"{architecture(model)}.{key}": value for key, value in values.items()}


def frequency_divisors(model: Checkpoint) -> list[float] | None:
    """Return the factors by which Llama 3 slows its long waves down. GGUF stores them as a tensor."""
    rope = model.rope
    if rope.get("rope_type") != "llama3":
        return None
    size, low, high = _head_size(model), rope["low_freq_factor"], rope["high_freq_factor"]
    divisors = []
    for pair in range(size // 2):
        turns = rope["original_max_position_embeddings"] / (2 * math.pi * rope_base(model) ** (2 * pair / size))
        kept = min(1.0, max(0.0, (turns - low) / (high - low)))
        divisors.append(1 / (kept + (1 - kept) / rope["factor"]))
    return divisors
