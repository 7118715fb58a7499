"""The taps of a compiled engine: what each layer's attention has put into the KV cache, and the final hidden state."""

from llm_parity.checkpoints.layout import Layout
from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.pairing import Pairing
from llm_parity.engines.protocol import ProbeFailure
from llm_parity.records.trace import Tap
from llm_parity.worker.parity_worker.probes.messages import CheckReaders, Failed, NotApplicable, TapPoint


def readable(connection: Connection) -> tuple[dict[Tap, TapPoint], str | None]:
    """Return the taps that every rank can read. Where they show no layer, return the reason too."""
    layout = connection.pairing.layout
    if layout.mixtures and "mixer" in layout.blocks.values():
        return (
            {},
            "a compiled engine does not show its choice of experts, on which this model's recurrent layers depend",
        )
    points, reasons = _candidates(connection.pairing), {}
    for replies in connection.probe(CheckReaders(list(points.values())), "finding its KV cache"):
        for point, reply in zip(points.values(), replies, strict=True):
            if isinstance(reply, Failed):
                raise ProbeFailure(reply.error)
            if isinstance(reply, NotApplicable):
                reasons[point.module] = reply.reason
    kept = {tap: point for tap, point in points.items() if point.module not in reasons}
    if any(point.part != "final" for point in kept.values()):
        return kept, None
    reason = next(iter(reasons.values()), "it has none that pairs with transformers' attention")
    return {}, f"a compiled engine shows its layers through the KV cache, and {reason}"


def _candidates(pairing: Pairing) -> dict[Tap, TapPoint]:
    layout, points = pairing.layout, dict[Tap, TapPoint]()
    firsts = {layout.layer_of(block): block for block in reversed(layout.attention_blocks)}
    for block in reversed(firsts.values()):
        if block in layout.blocks_with_qkv_taps and (module := pairing.module(block)):
            points |= {tap: TapPoint(tap.key, module, part) for tap, part in _cached_by(layout, block).items()}
    # Some models project the stream to another width after their final norm.
    if layout.final_norm and layout.expected[layout.embedding_tensor][1] == layout.width:
        points[Tap(layout.final_norm)] = TapPoint(Tap(layout.final_norm).key, "", "final")
    return points


def _cached_by(layout: Layout, block: str) -> dict[Tap, str]:
    """Latent attention caches what its keys and values are made from, and the keys that all heads share."""
    if f"{block}.kv_b_proj.weight" in layout.parameters.values():
        return {Tap(f"{block}.kv_b_proj", "input"): "cached-latent", Tap(block, "shared-keys"): "cached-shared-keys"}
    return {Tap(block, "keys"): "cached-keys", Tap(block, "values"): "cached-values"}
