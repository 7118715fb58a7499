"""Matches the engine's rows to the sequences, by request and position, and checks them against the token ids."""

from collections import Counter

import numpy as np

from llm_parity.checkpoints.layout import Layout
from llm_parity.records.trace import RankTrace, Tap
from llm_parity.records.workload import Workload
from llm_parity.reference.models.batch import Batch, Sequence


class Alignment:
    def __init__(self, ranks: list[RankTrace], taps: list[Tap], workload: Workload, sequences: list[Sequence]) -> None:
        self.ranks = ranks
        self._rows: dict[int, np.ndarray] = {}
        self._own: dict[int, np.ndarray] = {}
        self.problem = _structural_problem(ranks, taps) or self._match(ranks[0], sequences)
        if self.problem:
            self._rows = {}
        self._borrow_cached_rows(workload, sequences)

    def _match(self, trace: RankTrace, sequences: list[Sequence]) -> str | None:
        planned = [(r, start + at) for step in trace.steps for r, start, count in step for at in range(count)]
        if not set(map(tuple, trace.rows[:, :2].tolist())) <= set(planned):
            return "the model got positions other than those that the scheduler planned"
        counts = Counter(request for request, _ in planned)
        for sequence in sequences:
            mine = np.flatnonzero((trace.rows[:, 0] == sequence.request) & (trace.rows[:, 1] < len(sequence.tokens)))
            positions = trace.rows[mine, 1]
            if len(mine) and counts[sequence.request] != np.count_nonzero(trace.rows[:, 0] == sequence.request):
                return f"rows of request {sequence.request} that the scheduler planned were not recorded"
            rows = np.full(len(sequence.tokens), -1)
            rows[positions] = mine  # After a preemption or a rejected draft a row comes again, and the last one counts.
            # A rejected draft held another token. No prompt's row is a draft, nor a request's first in a step.
            _, firsts = np.unique(trace.rows[mine, 2], return_index=True)
            may_be_draft = (positions >= sequence.prompt_length) & ~np.isin(np.arange(len(mine)), firsts)
            is_right = trace.rows[mine, 3] == np.array(sequence.tokens)[positions]
            if not (is_right | (may_be_draft & (rows[positions] != mine))).all():
                return f"the rows of request {sequence.request} hold other tokens than the request does"
            if len(mine):
                self._rows[sequence.request], self._own[sequence.request] = rows, rows >= 0
        return None

    def _borrow_cached_rows(self, workload: Workload, sequences: list[Sequence]) -> None:
        """Take the rows that the prefix cache supplied from the earlier request with the same start."""
        traced = [sequence for sequence in sequences if sequence.request in self._rows]
        for sequence in traced:
            rows, request = self._rows[sequence.request], workload.requests[sequence.request]
            for donor in (
                sorted(traced, key=lambda s: workload.requests[s.request].schedule.batch) if (rows < 0).any() else ()
            ):
                other = workload.requests[donor.request]
                visible = (
                    other.schedule.batch <= request.schedule.batch
                    if workload.warm_cache
                    else other.schedule.batch == request.schedule.batch
                )
                if visible and other.adapter == request.adapter:
                    length = min(len(rows), len(donor.tokens))
                    same = np.cumprod(np.equal(sequence.tokens[:length], donor.tokens[:length])).astype(bool)
                    usable = np.flatnonzero(same & (rows[:length] < 0) & self._own[donor.request][:length])
                    rows[usable] = self._rows[donor.request][usable]

    def covers(self, sequence: Sequence) -> bool:
        return sequence.request in self._rows and bool((self._rows[sequence.request] >= 0).all())

    def rows(self, batch: Batch) -> np.ndarray:
        return np.concatenate([self._rows[sequence.request][sequence.positions] for sequence in batch.sequences])

    def own(self, batch: Batch) -> np.ndarray:
        """Return which rows the engine computed for this very request."""
        return np.concatenate([self._own[sequence.request][sequence.positions] for sequence in batch.sequences])


def lost_taps(ranks: list[RankTrace], taps: list[Tap], layout: Layout) -> list[Tap]:
    """Return the taps that have no rows, where a block is among them. Its layer then shows whether the block ran."""
    if any(rank.problem for rank in ranks):
        return []
    lost = [tap for tap in taps if any(tap.key not in rank.taps for rank in ranks)]
    return lost if len(lost) < len(taps) and any(Tap(block) in lost for block in layout.main_blocks) else []


def _structural_problem(ranks: list[RankTrace], taps: list[Tap]) -> str | None:
    if not ranks:
        return "the engine recorded no rows"
    for rank in ranks:
        if rank.problem:
            return rank.problem
        if absent := [tap.module for tap in taps if tap.key not in rank.taps]:
            return f"the probe on {absent[0]} did not get one row for each token"
        if not np.array_equal(rank.rows, ranks[0].rows):
            return "the ranks computed different rows"
    return None
