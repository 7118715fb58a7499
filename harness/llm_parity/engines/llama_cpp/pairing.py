"""Finds the tensor of llama.cpp's graph for each tap: by the weights that it is computed with, or by its name.

Numbers play no part: pairing by agreement would throw out the very block that is faulty.
"""

from collections.abc import Iterator

from llm_parity.checkpoints.layout import Layout, is_within
from llm_parity.engines.llama_cpp.graphs import Graph
from llm_parity.engines.llama_cpp.shim import Selector
from llm_parity.records.trace import OPERANDS, Tap

_OPERAND_NAMES = ("Qcur", "Kcur", "Vcur")


def candidates(layout: Layout, names: dict[str, str]) -> dict[Tap, Selector]:
    """`names` has GGUF's name for each tensor of the files."""
    modules = filter(None, (*layout.blocks, layout.final_norm))
    return {tap: selector for module in modules for tap, selector in _of_module(layout, names, module)}


def _of_module(layout: Layout, names: dict[str, str], module: str) -> Iterator[tuple[Tap, Selector]]:
    tensors = [name for name in layout.expected if is_within(layout.parameters[name], module)]
    is_norm = layout.blocks.get(module, "norm") == "norm"
    weights = [name for name in tensors if name.endswith(".weight") and (is_norm or name in layout.projections)]
    lasts = [name for name in weights if layout.module_name(name).removesuffix(".weight") in layout.last_projections]
    firsts = [name for name in weights if name not in lasts and name in names]
    for name in firsts[:1]:
        yield Tap(module, "stream"), Selector("norm-input" if is_norm else "input", names[name])
    if module in layout.blocks_with_qkv_taps:
        for operand, name in zip(OPERANDS, _OPERAND_NAMES, strict=True):
            yield Tap(module, operand), Selector("unscaled", f"{name}-{layout.layer_of(module)}")
    lasts = weights if is_norm else lasts
    if len(lasts) == 1:
        bias = f"{lasts[0].removesuffix('.weight')}.bias"
        if last := names.get(bias if bias in tensors else lasts[0]):
            yield Tap(module), Selector("output", last)


def chosen(layout: Layout, taps: list[Tap], graph: Graph) -> list[Tap]:
    """Return those that this graph has, with rows of the right width, in the order that they run."""
    found = {tap: graph.tensors[number] for number, tap in enumerate(taps) if number in graph.tensors}
    outputs = {tensor.place for tap, tensor in found.items() if tap.part == "output"}
    widths = {len(rows) * layout.width for rows in (graph.rows, graph.logit_rows)}
    kept = [
        tap
        for tap, tensor in found.items()
        # A norm after a block gets that block's output, and a block after a norm that norm's. Neither is the stream.
        if tap.part in OPERANDS or (tensor.values in widths and (tap.part == "output" or tensor.origin not in outputs))
    ]
    # The queries are computed before a kernel needs the others, in whatever order.
    places = {
        tap: found.get(Tap(tap.module), found[tap]).place if tap.part in OPERANDS else found[tap].place for tap in kept
    }
    return sorted(kept, key=places.__getitem__)
