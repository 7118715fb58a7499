"""Measures the noise floor again where a few positions are far off.

Where a token is on the edge of becoming an attention sink, rounding decides whether it does, and moves its logits by
several nats. The same-dtype reference is one draw of that, and may be lucky where a healthy engine is not.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median_high
from typing import Any

import numpy as np
import torch

from llm_parity.measure.scoring import TOP, kl_divergence, rms_error
from llm_parity.records.measurements import Position
from llm_parity.reference.models.arithmetic import rounding_unit
from llm_parity.reference.models.batch import MOST_ROWS, Batch
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped

_TIMES_THE_FLOOR = 6
_MOST_OUTLIERS = 4
"""In a batch. More are no chance, and a faulty engine is spared the draws."""
_DRAWS = 16
_LEAST_DRAWS = 3


class _Rounding:
    """Moves the output of each block and layer at random, as far as one rounding would."""

    feeds = False

    def __init__(self, unit: float) -> None:
        self._unit, self._generator = unit, torch.Generator().manual_seed(0)

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        layout = side.layout
        routers = {mixture.router for mixture in layout.mixtures.values()}
        with contextlib.ExitStack() as stack:
            for name in [*layout.blocks, *map(layout.layer, range(layout.depth))]:
                if name not in routers:
                    stack.enter_context(wrapped(side.module(name), self._moved))
            yield

    def _moved(self, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        output = forward(*args, **options)
        values = first_tensor(output)
        noise = 2 * torch.rand(values.shape, generator=self._generator) - 1
        return with_first_tensor(output, values * (1 + self._unit * noise.to(values)))


def with_floors_redrawn(
    positions: list[Position], variant: StreamedReference, batch: Batch, spread: float
) -> list[Position]:
    """Raise an outlier's floor where rounding alone makes an outlier of it too. Other positions stay as they are."""
    unit = rounding_unit(variant.fp32.engine_dtype)
    sound = [p for p in positions if p.finite and p.fp32_finite and p.same_dtype_finite]
    typical = max(median_high([p.error_floor for p in sound] or [0]), unit)

    def bound(position: Position) -> float:
        return _TIMES_THE_FLOOR * spread * max(position.error_floor, typical)

    outliers = [position for position in sound if _distance(position) > bound(position)]
    if len(outliers) > _MOST_OUTLIERS:
        return positions
    redrawn = {}
    for position in outliers:
        error, kl = _worst_draw(position, variant, batch, unit)
        if error > bound(position):
            # No higher than the engine's own error, since a large floor would hide others in a mean.
            redrawn[position.request, position.index] = replace(
                position,
                error_floor=min(error, _distance(position)),
                kl_floor=max(position.kl_floor, min(kl, position.kl or 0)),
            )
    return [redrawn.get((position.request, position.index), position) for position in positions]


def _distance(position: Position) -> float:
    return max(position.error or 0, 0 if position.draw else position.margin)


def _worst_draw(position: Position, variant: StreamedReference, batch: Batch, unit: float) -> tuple[float, float]:
    """Return the largest log-probability error and KL that rounding gives at a position."""
    spans = [sequence for sequence in batch.sequences if sequence.request == position.request]
    last = spans[0].prompt_length - 1 + position.index
    sequence = next(span for span in spans if last in span.positions)
    sequence = sequence.span(range(sequence.first_position, last + 1), sequence.earlier)
    count = min(_DRAWS, max(_LEAST_DRAWS, MOST_ROWS // len(sequence.tokens)))
    one, many = Batch([sequence]), Batch([sequence] * count)
    exact = variant.run(one, same_dtype=False)(one.outputs[-1:])[0].log_softmax(-1).expand(count, -1)
    drawn = variant.run(many, _Rounding(unit), same_dtype=False)(np.array(many.starts[1:]) - 1)[0].log_softmax(-1)
    return float(rms_error(exact, drawn, exact.topk(TOP).indices).max()), float(kl_divergence(exact, drawn).max())
