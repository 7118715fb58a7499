"""The keys that quantised files have in place of a weight's, and beside it."""

import re

_BNB_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".quant_state.", ".SCB", ".weight_format")
_CODES = ("weight_packed", "qweight")
_PARTS = re.compile(
    r"weight_(scale|scale_inv|zero_point|shape|g_idx|global_scale)|input_(scale|zero_point|global_scale)|"
    r"qzeros|scales|g_idx"
)
_OF_EXPERTS = re.compile(r"(.*\.experts\.\w+_proj)_(blocks|scales)")
_OF_CACHE = re.compile(r"\.(k|v|q|kv|prob)_(scale|zero_point)$")


def split(key: str) -> tuple[str, str | None]:
    """Return the tensor that a key belongs to, and which part of its state it is.

    None stands for the codes themselves.
    """
    if bank := _OF_EXPERTS.fullmatch(key):
        return bank[1], None if bank[2] == "blocks" else "weight_scale"
    module, _, leaf = key.rpartition(".")
    if leaf in _CODES:
        return f"{module}.weight", None
    return (f"{module}.weight", leaf.replace("scale_inv", "scale")) if _PARTS.fullmatch(leaf) else (key, None)


def part_of(tensor: str, part: str | None) -> str:
    """Return the usual name of a part."""
    return f"{tensor}:{part}" if part else tensor


def is_bnb_state(name: str) -> bool:
    return any(part in name for part in _BNB_PARTS)


def is_state(name: str) -> bool:
    """Return whether the tensor of this usual name holds quantisation state."""
    return is_bnb_state(name) or ":" in name or bool(_OF_CACHE.search(name))
