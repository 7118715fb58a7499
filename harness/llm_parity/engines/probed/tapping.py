"""Chooses the taps: every point that both sides have, as far as one short step of the engine shows."""

from dataclasses import dataclass, replace
from typing import Any

from llm_parity.checkpoints.layout import is_within
from llm_parity.engines.probed.pairing import Pairing
from llm_parity.records.base import Record
from llm_parity.records.trace import OPERANDS, Tap

_OF_KERNELS = (*OPERANDS, "shared-keys")


@dataclass(frozen=True)
class Point:
    """A tap, in the engine's terms."""

    module: str
    part: str
    piece: int | None = None
    adds_residual: bool = False

    def for_worker(self, tap: Tap) -> dict[str, Any]:
        return {"key": tap.key, **vars(self)}


class Seen(Record):
    calls: int = 0
    width: int = 0
    heads: int = 0
    """Where the rows are split by head."""
    gets_last_output: bool = False
    adds_residual: bool = False
    kernels: int = 0
    """How many kernels that may cut bits off had run by then."""


def candidates(pairing: Pairing) -> dict[Tap, Point]:
    layout, points = pairing.layout, {}
    routers = {mixture.router for mixture in layout.mixtures.values()}
    for name in filter(None, (*layout.blocks, layout.final_norm)):
        if name in routers or (module := pairing.module(name)) is None:
            continue
        points[Tap(name, "stream")] = Point(module, "stream")
        inner = pairing.within(module).values()
        is_summed = any(one.mixes for one in inner) or not any(one.is_partial for one in inner)
        if is_summed and all(is_within(holder, module) for holder in pairing.holders(name)):
            points[Tap(name)] = Point(module, "output")
        for part in _OF_KERNELS if name in layout.blocks_with_qkv_taps else ():
            points[Tap(name, part)] = Point(module, part)  # type: ignore[arg-type]
    for mixture in layout.mixtures.values():
        if holder := pairing.module(mixture.moe_block):
            points[Tap(mixture.router, "choice")] = Point(holder, "choice")
        if scorer := pairing.places.get(layout.tensor_of(mixture.scores)):
            points[Tap(mixture.router)] = Point(scorer.module, "logits")
    return points


def of_projections(pairing: Pairing, tensors: list[str]) -> dict[Tap, Point]:
    """What goes into each of these, and what comes out."""
    layout = pairing.layout
    plain = (name for name in tensors if name in layout.projections and name not in layout.converted)
    modules = [layout.module_name(name).removesuffix(".weight") for name in plain]
    # Latent attention folds some of its projections into its kernel, and calls them on other rows or not at all.
    taps = [Tap(name, part) for name in modules for part in ("input", "output") if ".kv_b_proj" not in name]
    return {tap: point for tap in taps if (point := inner_point(pairing, tap))}


def chosen(pairing: Pairing, points: dict[Tap, Point], seen: dict[str, Seen]) -> dict[Tap, Point]:
    """In the order that they run."""
    layout, by_key = pairing.layout, {tap.key: tap for tap in points}
    counts = {mixture.router: mixture.count for mixture in layout.mixtures.values()}
    kept: dict[Tap, Point] = {}
    begun: set[int | None] = set()
    for tap, one in ((by_key[key], one) for key, one in seen.items() if one.calls == 1 and one.width):
        layer = layout.layer_of(tap.module)
        is_inner = layer is not None and tap.module not in layout.blocks and tap.module not in counts
        if tap.part in ("stream", "output") and not is_inner and one.width != counts.get(tap.module, layout.width):
            continue
        if tap.part == "stream":
            # A norm after a block gets that block's output. Any other gets the stream, as does a layer's first module.
            reads_stream = layout.blocks.get(tap.module) == "norm" and (one.adds_residual or not one.gets_last_output)
            if layer in begun and not reads_stream:
                continue
            begun.add(layer)
        kept[tap] = replace(points[tap], adds_residual=one.adds_residual)
    return kept


def uncalled_blocks(pairing: Pairing, points: dict[Tap, Point], seen: dict[str, Seen]) -> list[str]:
    """The engine has them, and did not run them once. Their layers' numbers tell whether that is its design."""
    paired = (block for block in pairing.layout.main_blocks if Tap(block) in points)
    return [block for block in paired if seen.get(Tap(block).key, Seen()).calls != 1]


def truncating_blocks(pairing: Pairing, kept: dict[Tap, Point], seen: dict[str, Seen]) -> frozenset[str]:
    """The blocks in which a kernel ran that may cut bits off, and their layers, which stand for unpaired blocks."""
    layout, blocks, before = pairing.layout, set(), 0
    for tap in kept:
        is_inner = layout.layer_of(tap.module) is not None and layout.block_of(tap.module) != tap.module
        if tap.part == "output" and not is_inner and layout.blocks.get(tap.module) != "projection":
            if seen[tap.key].kernels > before:
                blocks.add(tap.module)
            before = seen[tap.key].kernels
    unpaired = {layout.layer_of(block) for block in layout.main_blocks if Tap(block) not in kept} if before else ()
    return frozenset({*blocks, *(layout.layer(layer) for layer in unpaired if layer is not None)})


def inner_point(pairing: Pairing, tap: Tap) -> Point | None:
    """For a look inside a block: its input, or a projection's input or output."""
    if tap.module in pairing.layout.blocks:
        return Point(module, tap.part) if (module := pairing.module(tap.module)) else None
    place = pairing.places.get(pairing.layout.tensor_of(f"{tap.module}.weight"))
    if place is None:
        return None
    joined = sum((one.module, one.leaf) == (place.module, place.leaf) for one in pairing.places.values())
    if place.piece is not None and joined != pairing.tree.modules[place.module].pieces:
        return None
    return Point(place.module, tap.part, place.piece)
