"""Splits an encoder or a vision tower into the modules that are replayed one by one."""

import re
from collections.abc import Iterator

from torch import nn

from llm_parity.records.measurements import Kind

_ATTENTION = re.compile(r"(Attention|Attn)(?!.*(Layer|Block)$)")


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(values.ndim > 2 for values in module.parameters())


def stages_of(module: nn.Module, name: str) -> Iterator[tuple[str, Kind]]:
    """Yield the blocks of its layers, and whatever has parameters before and after those."""
    if not any(True for _ in module.parameters()):
        return
    if is_norm(module):
        yield name, "norm"
    elif _ATTENTION.search(type(module).__name__):
        yield name, "attention"
    elif isinstance(module, nn.ModuleList) or any(_ATTENTION.search(type(m).__name__) for m in module.modules()):
        for leaf, child in module.named_children():
            yield from stages_of(child, f"{name}.{leaf}".lstrip("."))
    else:
        yield name, "mlp" if re.search(r"\.\d+\.", name) else "projection"
