"""The engine's rotary embedding by itself, against the angles that transformers gives the same block."""

from typing import Any

import numpy as np
import torch

from llm_parity.measure.scoring import compare_rows
from llm_parity.records.internals import RotaryProbe
from llm_parity.records.measurements import Block, Rows
from llm_parity.reference.models.arithmetic import ANGLE_UNIT

Angles = tuple[torch.Tensor, torch.Tensor]
"""Cosines and sines, by position and frequency."""


def angles_in(tables: Any) -> Angles | None:
    """Return RoPE's angles.

    Models keep them as complex numbers, or once for each frequency, or once for each element of a head.
    """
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


def replay_rotary(probe: RotaryProbe, layer: int, sides: list[Angles], dtype: torch.dtype, unit: float) -> Block | None:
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
            _rotated(
                probe.before.to(exact.device, side_dtype), cos[probe.positions], sin[probe.positions], side_by_side
            )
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
