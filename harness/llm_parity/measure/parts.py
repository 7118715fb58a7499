"""Narrows a fault down within a block: which projection, which head, which rank."""

import contextlib
from collections import defaultdict

import numpy as np
import torch

from llm_parity.checkpoints.layout import Layout, is_within
from llm_parity.measure import operands
from llm_parity.measure.ledger import Ledger
from llm_parity.measure.scoring import compare_rows
from llm_parity.records.measurements import Part
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.taps import watching


def taps_within(layout: Layout, block: str, planned: list[Tap]) -> list[Tap]:
    """Return the block's input, its first projections, its operands, its last projection's input, and its output.

    There are none for a block of another build, such as a mixture of experts.
    """
    tensors = (name for name in layout.expected if name in layout.projections and name not in layout.converted)
    inner = [module for name in tensors if is_within(module := layout.module_name(name).removesuffix(".weight"), block)]
    last = [name for name in inner if name in layout.last_projections]
    is_mixture = any(mixture.moe_block == block for mixture in layout.mixtures.values())
    if layout.blocks.get(block) not in ("attention", "mlp") or is_mixture or len(last) != 1:
        return []
    opened = [tap for tap in planned if tap.module == block and tap.part in OPERANDS]
    first = [Tap(name) for name in inner if name not in last]
    return [Tap(block, "input"), *first, *opened, Tap(last[0], "input"), Tap(block)]


class Parts:
    """Each step gets the engine's own input to it. But the first projections' outputs are only looked at."""

    feeds = True

    def __init__(self, layout: Layout, taps: list[Tap], ledger: Ledger) -> None:
        self._taps, self._ledger, self._block = taps, ledger, taps[-1].module
        self._is_attention = layout.blocks[self._block] == "attention"
        self._own: dict[Tap, dict[bool, list[torch.Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._shares: dict[Tap, list[list[torch.Tensor]]] = defaultdict(list)
        self._head: int | None = None

    def watch(self, side: LayerwiseModel) -> contextlib.AbstractContextManager[None]:
        return watching(side, self._taps, self._see)

    def _see(self, forward_pass: Pass, tap: Tap, reference_rows: torch.Tensor) -> torch.Tensor | None:
        if not forward_pass.is_fed or tap not in self._taps:
            return None
        shares = self._ledger.recorded(forward_pass, tap)
        if tap == self._taps[0]:
            return shares[0]
        engine_input = torch.cat(shares, 1) if tap.part == "input" else None
        if tap.part in OPERANDS:
            if (pair := operands.comparable(tap, shares, reference_rows)) is None:
                return None
            first = self._ledger.batch.rows.position[forward_pass.padded.rows] == 0
            form = (
                operands.fitting_form(pair[0][first], reference_rows[first], forward_pass.side.config)
                or operands.AS_IT_IS
            )
            engine_input, self._head = form.apply(pair[0]), reference_rows.shape[2]
            shares = [
                form.apply(rows.unflatten(1, (-1, self._head))).flatten(1)
                for rows in shares
                if not rows.shape[1] % self._head
            ]
        self._own[tap][forward_pass.side.is_same_dtype].append(reference_rows.flatten(1))
        self._shares[tap] += [] if forward_pass.side.is_same_dtype else [shares]
        return engine_input if engine_input is not None and engine_input.shape == reference_rows.shape else None

    def parts(self, unit: float) -> list[Part]:
        compared: list[Part] = []
        angle_unit = max(unit, int(self._ledger.batch.rows.position.max()) * arithmetic.ANGLE_UNIT)
        projections = [tap for tap in self._taps[1:-2] if tap.part == "output"]
        for tap, sides in self._own.items():
            shares = [torch.cat(padded_batches) for padded_batches in zip(*self._shares[tap], strict=True)]
            expected = [torch.cat(sides[is_same_dtype]) for is_same_dtype in (False, True)]
            if tap == self._taps[-1]:
                compared.append(Part(self._taps[-2].module, None, _score(shares[0], *expected, unit=unit)))
            elif tap.part == "input":
                name, head = ("attention heads", self._head) if self._is_attention else ("activation", None)
                compared += _by_rank(name, shares, expected, unit, head)
            elif tap.part in OPERANDS:
                floor = unit if tap.part == "values" else angle_unit
                compared += _by_rank(tap.part, shares, expected, floor, self._head if tap.part == "queries" else None)
            elif len(shares) == 1 or len(projections) > 1:  # A joined projection is interleaved over the ranks.
                compared += _by_rank(tap.module, shares, expected, unit, None, in_any_order=True)
        return compared


def _by_rank(
    name: str,
    shares: list[torch.Tensor],
    expected: list[torch.Tensor],
    unit: float,
    head: int | None,
    in_any_order: bool = False,
) -> list[Part]:
    """Score each rank's shard.

    `in_any_order` is for projections, whose rows an engine may keep in an order of its own.
    """
    parts = []
    for rank, rows in enumerate(shares):
        width = rows.shape[1]
        if expected[0].shape[1] % width:
            continue
        start = rank * (expected[0].shape[1] // width) // len(shares) * width
        every = [rows, *(values[:, start : start + width] for values in expected)]
        heads = {
            (start + at) // head: _score(*(values[:, at : at + head] for values in every), unit=unit)
            for at in (range(0, width, head) if head else ())
            if head
        }
        score = _score(*every, unit=unit)
        if in_any_order and _score(*(values.sort().values for values in every), unit=unit) < 1:
            score = min(score, 1)
        parts.append(Part(name, rank if len(shares) > 1 else None, score, heads))
    return parts


def _score(*rows: torch.Tensor, unit: float) -> float:
    """Return the score of the engine's rows, the FP32 reference's and the same-dtype reference's."""
    error, floor, _ = compare_rows(*rows)
    return float(np.sqrt(np.mean(error**2)) / max(np.sqrt(np.mean(floor**2)), unit))
