"""Chooses the taps: every point that both sides have, as far as one short step of the engine shows."""

from dataclasses import replace

from llm_parity.checkpoints.layout import is_within
from llm_parity.engines.probed.pairing import Pairing
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.worker.parity_worker.probes.messages import TapCalls, TapPoint


def _point(tap: Tap, engine_module: str, piece: int | None = None) -> TapPoint:
    return TapPoint(tap.key, engine_module, tap.part, piece)


def candidates(pairing: Pairing) -> dict[Tap, TapPoint]:
    layout, points = pairing.layout, {}
    routers = {mixture.router for mixture in layout.mixtures.values()}
    for name in filter(None, (*layout.blocks, layout.final_norm)):
        if name in routers or (module := pairing.module(name)) is None:
            continue
        taps, inner = [Tap(name, "stream")], pairing.within(module).values()
        is_summed = any(part.runs_experts for part in inner) or not any(part.is_partial for part in inner)
        if is_summed and all(is_within(holder, module) for holder in pairing.holders(name)):
            taps.append(Tap(name))
        if name in layout.blocks_with_qkv_taps:
            taps += [*(Tap(name, operand) for operand in OPERANDS), Tap(name, "shared-keys")]
        points.update({tap: _point(tap, module) for tap in taps})
        if Tap(name) in points and any(part.may_be_partial for part in inner):
            points[Tap(name)] = replace(points[Tap(name)], may_be_partial=True)
    for mixture in layout.mixtures.values():
        choice, logits = Tap(mixture.router, "choice"), Tap(mixture.router)
        if moe_block := pairing.module(mixture.moe_block):
            points[choice] = _point(choice, moe_block)
        if scorer := pairing.places.get(layout.tensor_of(mixture.scores)):
            points[logits] = TapPoint(logits.key, scorer.module, "logits")
    return points


def stages(pairing: Pairing) -> dict[str, str]:
    """Return the engine's module for each stage of an encoder or a tower, where one has just its tensors."""
    paired = {}
    for name in pairing.layout.stages:
        module, holders = pairing.module(name), pairing.holders(name)
        if module and holders and all(is_within(holder, module) for holder in holders):
            paired[name] = module
    return {name: module for name, module in paired.items() if list(paired.values()).count(module) == 1}


def rotaries(pairing: Pairing) -> dict[str, TapPoint]:
    """Return the input of the engine's rotary embedding, for each attention block that has one."""
    points = {}
    for block, kind in pairing.layout.blocks.items():
        name = f"{pairing.module(block)}.rotary_emb" if kind == "attention" else None
        if name in pairing.tree.modules and pairing.tree.modules[name].is_rotary:
            points[block] = _point(Tap(block, "input"), name)
    return points


def of_projections(pairing: Pairing, tensors: list[str]) -> dict[Tap, TapPoint]:
    """Return taps for what goes into each of these, and what comes out."""
    layout = pairing.layout
    plain = (name for name in tensors if name in layout.projections and name not in layout.converted)
    modules = [layout.module_name(name).removesuffix(".weight") for name in plain]
    # Latent attention folds some of its projections into its kernel, and calls them on other rows or not at all.
    taps = [Tap(name, part) for name in modules for part in ("input", "output") if ".kv_b_proj" not in name]
    return {tap: point for tap in taps if (point := inner_point(pairing, tap))}


def chosen(pairing: Pairing, points: dict[Tap, TapPoint], calls: dict[str, TapCalls]) -> dict[Tap, TapPoint]:
    """Return those that the step reached once, with rows of the right width, in the order that they run."""
    layout, by_key = pairing.layout, {tap.key: tap for tap in points}
    expert_counts = {mixture.router: mixture.count for mixture in layout.mixtures.values()}
    kept: dict[Tap, TapPoint] = {}
    begun_layers: set[int | None] = set()
    for key, call in calls.items():
        if call.count != 1 or not call.width:
            continue
        tap = by_key[key]
        layer, width = layout.layer_of(tap.module), expert_counts.get(tap.module, layout.width)
        is_inner = layer is not None and tap.module not in layout.blocks and tap.module not in expert_counts
        if tap.part in ("stream", "output") and not is_inner and call.width != width:
            continue
        if tap.part == "stream":
            # A norm after a block gets that block's output. Any other gets the stream, as does a layer's first module.
            is_norm = layout.blocks.get(tap.module) == "norm"
            if layer in begun_layers and not (is_norm and (call.adds_residual or not call.gets_last_output)):
                continue
            begun_layers.add(layer)
        kept[tap] = replace(points[tap], adds_residual=call.adds_residual)
    return kept


def uncalled_blocks(pairing: Pairing, points: dict[Tap, TapPoint], calls: dict[str, TapCalls]) -> list[str]:
    """Return the blocks that the engine has, and did not call exactly once. They are judged with their layers."""
    paired = (block for block in pairing.layout.main_blocks if Tap(block) in points)
    return [block for block in paired if calls.get(Tap(block).key, TapCalls()).count != 1]


def truncating_blocks(pairing: Pairing, kept: dict[Tap, TapPoint], calls: dict[str, TapCalls]) -> frozenset[str]:
    """Return the blocks in which a kernel ran that may truncate. A layer stands for its unpaired blocks."""
    layout, blocks, kernels = pairing.layout, set(), 0
    for tap in kept:
        is_inner = layout.layer_of(tap.module) is not None and layout.block_of(tap.module) != tap.module
        if tap.part == "output" and not is_inner and layout.blocks.get(tap.module) != "projection":
            if calls[tap.key].kernels_before > kernels:
                blocks.add(tap.module)
            kernels = calls[tap.key].kernels_before
    unpaired = {layout.layer_of(block) for block in layout.main_blocks if Tap(block) not in kept} if kernels else ()
    return frozenset({*blocks, *(layout.layer(layer) for layer in unpaired if layer is not None)})


def inner_point(pairing: Pairing, tap: Tap) -> TapPoint | None:
    """Return the point for a look inside a block: its input, or a projection's input or output."""
    if tap.module in pairing.layout.blocks:
        return _point(tap, module) if (module := pairing.module(tap.module)) else None
    place = pairing.places.get(pairing.layout.tensor_of(f"{tap.module}.weight"))
    if place is None:
        return None
    fused = sum((other.module, other.leaf) == (place.module, place.leaf) for other in pairing.places.values())
    if place.piece is not None and fused != pairing.tree.modules[place.module].pieces:
        return None
    return _point(tap, place.module, place.piece)
