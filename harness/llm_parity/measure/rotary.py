"""The engine's rotary embedding by itself, against the angles that transformers gives the same block."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from llm_parity.measure.scoring import compare_rows
from llm_parity.records.internals import RotaryProbe
from llm_parity.records.measurements import Block, Rows
from llm_parity.reference.models.arithmetic import ANGLE_UNIT
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.streamed import StreamedReference, walk
from llm_parity.reference.models.wrapping import wrapped

Angles = tuple[torch.Tensor, torch.Tensor]
"""Cosines and sines, by position and frequency."""


def angles_given(args: tuple[Any, ...], options: dict[str, Any]) -> Angles | None:
    """Return RoPE's angles, from the arguments of an attention block.

    Models keep them as complex numbers, or once for each frequency, or once for each element of a head.
    """
    tables = options.get("position_embeddings", args[1] if len(args) > 1 else None)
    if isinstance(tables, torch.Tensor) and tables.is_complex():
        tables = tables.real, tables.imag
    if not isinstance(tables, (tuple, list)) or len(tables) != 2 or getattr(tables[0], "ndim", 0) != 3:
        return None
    cos, sin = (table[0] for table in tables)
    half = sin.shape[1] // 2
    for first, second in ((slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2))):
        if sin[:, first].equal(sin[:, second]):
            return cos[:, first], sin[:, first]
    return cos, sin


class _AngleWatcher:
    feeds = False

    def __init__(self, blocks: list[str]) -> None:
        self._blocks = blocks
        self.angles: dict[str, list[Angles]] = defaultdict(list)
        """By block: the FP32 reference's, then the same-dtype reference's."""

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(wrapped(side.module(block), partial(self._note, block)))
            yield

    def _note(self, block: str, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if angles := angles_given(args, options):
            self.angles[block].append(angles)
        return forward(*args, **options)


def replay_rotaries(variant: StreamedReference, probes: list[RotaryProbe]) -> list[Block]:
    """Score the probes. Their positions may lie anywhere in the context, so they get a pass with one row for each."""
    layout, same_dtype = variant.layout, variant.sides[1]
    layers = {probe.module: layout.layer_of(probe.module) or 0 for probe in probes if probe.module in layout.blocks}
    if not layers:
        return []
    positions = torch.cat([probe.positions for probe in probes]).unique()
    (padded,) = variant.padded_batches(Batch.of([0] * len(positions)))
    padded.inputs["position_ids"] = positions[None].to(same_dtype.device)
    watcher = _AngleWatcher(list(layers))
    walk([variant], [Pass(side, padded, is_fed=False) for side in variant.sides], watcher, max(layers.values()))
    blocks = []
    for probe in probes:
        rows = torch.searchsorted(positions, probe.positions)
        if sides := [(cos[rows], sin[rows]) for cos, sin in watcher.angles[probe.module][:2]]:
            blocks.append(_scored(probe, layers[probe.module], sides, same_dtype.dtype, same_dtype.unit("")))
    return list(filter(None, blocks))


def _scored(probe: RotaryProbe, layer: int, sides: list[Angles], dtype: torch.dtype, unit: float) -> Block | None:
    """Score a rotary embedding.

    Which elements make a pair is the engine's to choose here. The queries show whether it chose right.
    """
    exact = sides[0][0]
    if 2 * exact.shape[1] > probe.before.shape[1]:
        return None
    scores = []
    for side_by_side in (False, True):
        dtypes = (torch.promote_types(exact.dtype, torch.float32), dtype)
        expected = [
            _rotated(probe.before.to(exact.device, side_dtype), cos, sin, side_by_side)
            for (cos, sin), side_dtype in zip(sides, dtypes, strict=True)
        ]
        scores.append(compare_rows(probe.after.to(exact.device), *expected))
    error, floor, gain = min(scores, key=lambda score: score[0].mean())
    positions = probe.positions.numpy()
    rows = Rows.unbatched(np.full(len(positions), -1), positions, np.zeros(len(positions), bool))
    return Block(probe.module, layer, "rotary", rows, error, np.maximum(floor, positions * ANGLE_UNIT), gain, unit)


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, side_by_side: bool) -> torch.Tensor:
    count, result = cos.shape[1], heads.clone()
    first = slice(0, 2 * count, 2) if side_by_side else slice(count)
    second = slice(1, 2 * count, 2) if side_by_side else slice(count, 2 * count)
    cos, sin = cos.to(heads.dtype), sin.to(heads.dtype)
    result[:, first] = heads[:, first] * cos - heads[:, second] * sin
    result[:, second] = heads[:, second] * cos + heads[:, first] * sin
    return result
