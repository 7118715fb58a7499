"""The context length and the scaling of RoPE, from the fields of a language model's config."""

from typing import Any

STRETCHING = ("dynamic", "linear")
"""With these kinds of RoPE, the config names the length from before the scaling."""
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_USUAL_LENGTH = 2048


def rope_in(config: dict[str, Any]) -> dict[str, Any]:
    """Return the scaling of RoPE. Settings for each type of layer count as none: they stretch only some layers."""
    settings = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(settings, dict) or any(isinstance(value, dict) for value in settings.values()):
        return {}
    return {"rope_type": settings.get("type", "default"), **settings}


def length_in(config: dict[str, Any]) -> int | None:
    lengths = (config.get(key) for key in _LENGTHS)
    return min((length for length in lengths if type(length) is int and 0 < length <= 2**40), default=None)


def context_in(config: dict[str, Any]) -> int:
    rope = rope_in(config)
    factor = rope.get("factor") or 1 if rope.get("rope_type") in STRETCHING else 1
    return int((length_in(config) or _USUAL_LENGTH) * factor)
