"""Finds the tensor of llama.cpp's graph for each tap: by the weights that it is computed with, or by its name.

Numbers play no part: pairing by agreement would throw out the very block that is faulty.
"""

from collections.abc import Iterator

from llm_parity.checkpoints.layout import Layout, is_within
from llm_parity.engines.llama_cpp.graphs import Graph
from llm_parity.engines.llama_cpp.shim import Selector
from llm_parity.records.trace import OPERANDS, Tap

_OPERANDS = (Selector("queries", "cache_k_l"), Selector("stored", "cache_k_l"), Selector("stored", "cache_v_l"))
"""By the cache, since some graphs go on with a tensor after its last name."""


def candidates(layout: Layout, names: dict[str, str]) -> dict[Tap, Selector]:
    """`names` has GGUF's name for each tensor of the files."""
    of_experts = {name for moe in layout.mixtures.values() for name in (moe.moe_block, moe.router, moe.experts)}
    modules = (name for name in (*layout.blocks, layout.final_norm) if name and name not in of_experts)
    pairs = [pair for module in modules for pair in _of_module(layout, names, module)]
    return dict([*pairs, *_of_mixtures(layout)])


def _of_mixtures(layout: Layout) -> Iterator[tuple[Tap, Selector]]:
    """A block that has shared experts too is judged with its layer, since their sum has no name of its own."""
    for layer, moe in layout.mixtures.items():
        yield Tap(moe.router, "choice"), Selector("named", f"ffn_moe_topk-{layer}")
        own = [name for name in layout.parameters.values() if is_within(name, moe.moe_block)]
        if moe.moe_block in layout.blocks and all(is_within(n, moe.router) or is_within(n, moe.experts) for n in own):
            yield Tap(moe.moe_block), Selector("named", f"ffn_moe_out-{layer}")


def _of_module(layout: Layout, names: dict[str, str], module: str) -> Iterator[tuple[Tap, Selector]]:
    tensors = [name for name in layout.expected if is_within(layout.parameters[name], module)]
    is_norm = layout.blocks.get(module, "norm") == "norm"
    weights = [name for name in tensors if name.endswith(".weight") and (is_norm or name in layout.projections)]
    lasts = [name for name in weights if layout.module_name(name).removesuffix(".weight") in layout.last_projections]
    firsts = [name for name in weights if name not in lasts and name in names]
    for name in firsts[:1]:
        yield Tap(module, "stream"), Selector("norm-input" if is_norm else "input", names[name])
    if module in layout.blocks_with_qkv_taps:
        for operand, selector in zip(OPERANDS, _OPERANDS, strict=True):
            yield Tap(module, operand), Selector(selector.rule, f"{selector.name}{layout.layer_of(module)}")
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
        if tap.part in (*OPERANDS, "choice")
        or (tensor.values in widths and (tap.part == "output" or tensor.origin not in outputs))
    ]
    # The queries are computed before a kernel needs the others, in whatever order.
    places = {
        tap: found.get(Tap(tap.module), found[tap]).place if tap.part in OPERANDS else found[tap].place for tap in kept
    }
    return sorted(kept, key=places.__getitem__)


def after_picking(layout: Layout, kept: list[Tap], taps: list[Tap], graph: Graph) -> list[Tap]:
    """Return those that come after the graph has picked the rows that get logits."""
    picked = len(graph.logit_rows) * layout.width
    has_all = (tap.part not in ("stream", "output") or graph.tensors[taps.index(tap)].values != picked for tap in kept)
    few = [tap for tap, is_whole in zip(kept, has_all, strict=True) if not is_whole]
    return few + [tap for tap in kept[kept.index(few[0]) :] if tap.part == "choice"] if few else []
