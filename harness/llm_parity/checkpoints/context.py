"""The context length and the scaling of RoPE, from the fields of a language model's config."""

import re
from typing import Any

STRETCHING = ("dynamic", "linear")
"""With these kinds of RoPE, the config names the length from before the scaling."""
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_USUAL_LENGTH = 2048
_WINDOW = re.compile(r"window(_size)?$|attention_chunk_size")
_OTHER_LENGTHS = ("original_max_position_embeddings", "floor_scale", "index_topk")


def rope_in(config: dict[str, Any]) -> dict[str, Any]:
    """Return the scaling of RoPE. Settings for each type of layer count as none: they stretch only some layers."""
    settings = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(settings, dict) or any(isinstance(value, dict) for value in settings.values()):
        return {}
    return {"rope_type": settings.get("type", "default"), **settings}


def is_window(key: str) -> bool:
    """Return whether a field says how far back a token attends."""
    return _WINDOW.search(key) is not None


def named_lengths(config: dict[str, Any]) -> dict[str, int]:
    """Return the lengths past which the model computes otherwise, by key. `config` is as transformers read it."""
    kinds = config.get("layer_types")
    has_windows = not kinds or any("sliding" in kind or "chunked" in kind for kind in kinds)
    rope = config.get("rope_parameters") or {}
    lengths = {}
    for fields in (config, rope, *(settings for settings in rope.values() if isinstance(settings, dict))):
        for key, value in fields.items():
            if type(value) is int and value > 0 and (key in _OTHER_LENGTHS or (has_windows and is_window(key))):
                lengths[key] = value
    if rope_in(config).get("rope_type") in STRETCHING and (stated := length_in(config)):
        lengths["max_position_embeddings"] = stated
    return lengths


def length_in(config: dict[str, Any]) -> int | None:
    lengths = (config.get(key) for key in _LENGTHS)
    return min((length for length in lengths if type(length) is int and 0 < length <= 2**40), default=None)


def context_in(config: dict[str, Any]) -> int:
    rope = rope_in(config)
    factor = rope.get("factor") or 1 if rope.get("rope_type") in STRETCHING else 1
    return int((length_in(config) or _USUAL_LENGTH) * factor)
