"""Where two engines' traces of the same tokens first differ in any bit."""

from typing import Literal

import numpy as np
import torch

from llm_parity.checkpoints.layout import Layout
from llm_parity.measure.alignment import Alignment
from llm_parity.measure.pooling import rows_of
from llm_parity.records.trace import LOGITS, RankTrace, Tap, Trace
from llm_parity.records.workload import Workload
from llm_parity.reference.models.batch import Batch, sequences_of

Depth = Literal["blocks", "logits", "outputs"]
_ROWS_AT_ONCE = 256


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare bit for bit. NaN equals nothing, so two engines that both give it are not called identical."""
    return first.shape == second.shape and torch.equal(first.double(), second.double())


def first_difference(
    workload: Workload, first: Trace, second: Trace, taps: list[Tap], layout: Layout | None
) -> tuple[Depth, bool, str | None]:
    """Return how deep both could be seen, whether they are equal there, and the first unequal module, if known."""
    if not first.ranks or not second.ranks or first.tokens != second.tokens:
        return "outputs", True, None
    if workload.pooling:
        return _of_pooling(workload, (first.ranks[0], second.ranks[0]), taps)
    first_rank, other, sequences = first.ranks[0], second.ranks[0], sequences_of(workload, first.completions)
    # A rank's share of a projection is as wide as the number of ranks makes it.
    shared = [tap for tap in taps if tap.key in first_rank.taps and tap.key in other.taps]
    shared = [tap for tap in shared if first_rank.taps[tap.key]["width"] == other.taps[tap.key]["width"]]
    sides = [Alignment(trace.ranks, shared, workload, sequences) for trace in (first, second)] if shared else []
    batch = Batch([sequence for sequence in sequences if sides and all(side.covers(sequence) for side in sides)])
    rows = [side.rows(batch) for side in sides] if batch.sequences else []
    for tap in shared if rows else ():
        held = first_rank.holds(tap.key, rows[0]) & other.holds(tap.key, rows[1])
        if not _equal_rows(tap.key, (first_rank, other), [side[held] for side in rows]):
            return "blocks", False, layout.block_of(tap.module) if layout else tap.module
    equal = _logits_equal(first, second, {(s.request, at) for s in sequences for at in range(len(s.tokens))})
    if equal is None:
        return "outputs", True, None
    saw_all = bool(rows) and len(batch.sequences) == len(sequences)
    return "blocks" if saw_all else "logits", equal, layout.head if layout and saw_all and not equal else None


def _of_pooling(
    workload: Workload, ranks: tuple[RankTrace, RankTrace], taps: list[Tap]
) -> tuple[Depth, bool, str | None]:
    rows = [np.concatenate([rows_of(rank, at) for at in range(len(workload.pooling))]) for rank in ranks]
    shared = [tap for tap in taps if all(tap.key in rank.taps for rank in ranks)]
    if not shared or not np.array_equal(ranks[0].rows[rows[0], 3], ranks[1].rows[rows[1], 3]):
        return "outputs", True, None
    module = next((tap.module for tap in shared if not _equal_rows(tap.key, ranks, rows)), None)
    return "blocks", module is None, module


def _logits_equal(first: Trace, second: Trace, wanted: set[tuple[int, int]]) -> bool | None:
    ranks = first.ranks[0], second.ranks[0]
    places = [rank.logit_places for rank in ranks]
    keys = sorted(wanted & places[0].keys() & places[1].keys())
    if not keys or any(LOGITS not in rank.taps for rank in ranks):
        return None
    rows = [np.array([at[key] for key in keys]) for at in places]
    return _equal_rows(LOGITS, ranks, rows)


def _equal_rows(key: str, ranks: tuple[RankTrace, RankTrace], rows: list[np.ndarray]) -> bool:
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows[0]), _ROWS_AT_ONCE))
    return all(_equal(ranks[0].read(key, rows[0][part]), ranks[1].read(key, rows[1][part])) for part in parts)
