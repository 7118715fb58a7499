"""Whose work the residual stream is, at each point where it is tapped."""

from llm_parity.checkpoints.layout import Layout
from llm_parity.records.trace import Tap


def layers_that_made(layout: Layout, taps: list[Tap]) -> dict[Tap, int]:
    """Return the layer that made each stream.

    A layer's first stream is that of the layer before it. The embedding counts as layer -1.
    """
    makers, last = {}, -1
    for tap in (tap for tap in taps if tap.part == "stream"):
        makers[tap], layer = last, layout.layer_of(tap.module)
        last = last if layer is None else layer
    return makers


def maker_name(layout: Layout, layer: int) -> str:
    return layout.embedding if layer < 0 else layout.layer(layer)
