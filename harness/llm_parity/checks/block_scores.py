"""A replayed block's scores: over all its rows, and over each request, place in the batch and range of positions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from llm_parity.checks.limits import GAIN_SIGMAS, LEAST_FOR_GAIN, MOST_TRUNCATION, Limits, for_sample, is_within
from llm_parity.records.measurements import Block, Rows
from llm_parity.records.trace import OPERANDS

_ALL_STEPS = "all"
_SPOILT = 32
"""Rounding units. The floor of keys and values is so high only where the stream before them is far off."""
_LONG, _RANGE = 512, 128
_OF_A_MEDIAN = 1.25
"""Its standard error, as a multiple of the mean's."""
_OF_A_DIFFERENCE = 0.954
"""The median distance between two draws, in standard deviations."""
_ROUND_IN_KERNELS = ("attention", "mlp", "mixer", "layer", "norm", *OPERANDS)


@dataclass(frozen=True)
class Phase:
    """Some of a block's rows: those of prefill steps, of decode steps, or of all steps."""

    name: str
    score: float
    limit: float
    gain: float
    gain_unit: float
    gain_limit: float
    request: int | None = None
    slot: int | None = None
    """A place in the batch. -1 is the last."""
    positions: range | None = None

    @property
    def gain_score(self) -> float:
        return abs(self.gain) / self.gain_unit

    @property
    def has_error(self) -> bool:
        return not is_within(self.score, self.limit)

    @property
    def has_gain(self) -> bool:
        return not is_within(self.gain_score, self.gain_limit)

    @property
    def is_faulty(self) -> bool:
        return self.has_error or self.has_gain


@dataclass(frozen=True)
class Scored:
    block: Block
    rows: np.ndarray
    phases: list[Phase]
    """Over all requests."""
    row_limit: float
    faulty_groups: list[Phase]
    """Over one request, place in the batch, or range of positions. A fault in few rows is lost among all of them."""
    faulty_requests: list[int]
    bias: float

    @property
    def pooled(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.has_error]

    @property
    def scaled(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.has_gain]

    @property
    def is_faulty(self) -> bool:
        return bool(self.pooled or self.scaled or self.faulty_groups or not is_within(self.rows.max(), self.row_limit))


def score_blocks(blocks: list[Block], limits: Limits) -> list[Scored]:
    """Score each block.

    An operand in an unknown form counts only where its block's output is wrong, which shows that it is no form.
    """
    return list(_scored(tuple(blocks), limits))


@lru_cache(maxsize=1)  # The check, the evidence and the search for a cause each ask for the same scores.
def _scored(blocks: tuple[Block, ...], limits: Limits) -> list[Scored]:
    biases = _truncation(blocks)
    scored = [_score_block(block, biases.get(_kind_of(block), 0.0) * block.unit, limits) for block in blocks]
    wrong = {
        name
        for item in scored
        if item.is_faulty and item.block.kind not in OPERANDS
        for name in (item.block.name, *item.block.spans)
    }
    return [item for item in scored if not item.block.is_unrelated or item.block.name in wrong]


def _truncation(blocks: tuple[Block, ...]) -> dict[tuple[object, ...], float]:
    """Return the usual change of scale of each kind of step.

    A kernel that cuts bits off shrinks every layer alike, so a change of scale is measured from the others'.
    """
    gains = defaultdict(list)
    for block in blocks:
        # In a compiled engine a fault spoils the later layers, whose change of scale then says nothing of a kernel.
        is_spoilt = block.from_cache and not block.step and float(np.median(block.floor)) > _SPOILT * block.unit
        if block.may_truncate and not is_spoilt and (block.step or block.kind in _ROUND_IN_KERNELS):
            gains[_kind_of(block)].append(float(np.median(block.gain)) / block.unit)
    return {kind: float(np.clip(np.median(layer_gains), -MOST_TRUNCATION, 0)) for kind, layer_gains in gains.items()}


def _kind_of(block: Block) -> tuple[object, ...]:
    """Return a key that is equal for the same step of two layers."""
    return block.kind, (block.step or "").removeprefix(block.name), block.may_truncate


def _score_block(block: Block, bias: float, limits: Limits) -> Scored:
    request, limits = block.rows.request, limits.through_cache() if block.from_cache else limits
    rows, phases = _score_rows(block, np.arange(len(request)), bias, limits)
    groups: list[Phase] = []
    faulty = set(request[~(rows <= limits.row)].tolist())
    requests = dict(_split_by(request))
    each = limits.for_groups(len(requests) or 1)
    for number, chosen in requests.items():
        own_rows, own_phases = _score_rows(block, chosen, bias, each, request=number)
        if wrong := [phase for phase in own_phases if phase.is_faulty]:
            groups += wrong
            faulty.add(number)
        if not is_within(own_rows.max(), each.row):  # The other requests' floors must not hide a row.
            rows[chosen] = np.fmax(rows[chosen], own_rows)
            faulty.add(number)
    ranges = list(_ranges(block.rows, requests, faulty))
    of_a_range = limits.for_groups(len(ranges) or 1)
    for number, positions, chosen in ranges:
        scored = _score_rows(block, chosen, bias, of_a_range, request=number)[1]
        if wrong := [replace(phase, positions=positions) for phase in scored if phase.is_faulty]:
            groups += wrong
            faulty.add(number)
    for slot, chosen in list(_slots(block.rows, requests, faulty)):
        if wrong := [phase for phase in _score_rows(block, chosen, bias, each, slot=slot)[1] if phase.is_faulty]:
            groups += wrong
            faulty.update(request[chosen].tolist())
    rest = np.flatnonzero(~np.isin(request, list(faulty)))
    if len(rest) and any(
        phase.is_faulty for phase in (_score_rows(block, rest, bias, limits)[1] if faulty else phases)
    ):
        faulty.update(request.tolist())
    return Scored(block, rows, phases, limits.row, groups, sorted(faulty - {-1}), bias)


def request_phases(item: Scored, limits: Limits) -> list[Phase]:
    requests = dict(_split_by(item.block.rows.request))
    each = limits.for_groups(len(requests) or 1)
    scored = (_score_rows(item.block, chosen, item.bias, each, request=number) for number, chosen in requests.items())
    return [phase for _, phases in scored for phase in phases]


def _ranges(rows: Rows, requests: dict[int, np.ndarray], faulty: set[int]) -> Iterator[tuple[int, range, np.ndarray]]:
    """Return the rows of each range of positions, in the long requests that are sound so far."""
    for number, chosen in requests.items():
        positions = rows.position[chosen]
        if number not in faulty and positions.max() >= _LONG:
            for _, part in _split_by(positions // _RANGE):
                yield number, range(positions[part].min(), positions[part].max() + 1), chosen[part]


def _slots(rows: Rows, requests: dict[int, np.ndarray], faulty: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Return the rows of each place in the batch. A faulty request would spoil the others that had its place."""
    sound = ~np.isin(rows.request, list(faulty))
    for slot, chosen in (*_split_by(np.where(sound, rows.slot, -1)), (-1, np.flatnonzero(rows.is_last & sound))):
        if len(chosen) and not np.array_equal(chosen, requests.get(int(rows.request[chosen[0]]), ())):
            yield slot, chosen


def _split_by(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = labels.argsort(kind="stable")
    values, starts = np.unique(labels[order], return_index=True)
    return (
        (label, rows) for label, rows in zip(values.tolist(), np.split(order, starts[1:]), strict=True) if label >= 0
    )


def _score_rows(
    block: Block, chosen: np.ndarray, bias: float, limits: Limits, request: int | None = None, slot: int | None = None
) -> tuple[np.ndarray, list[Phase]]:
    """Score these rows as if there were no others."""
    floors, gains, decode = block.floor[chosen], block.gain[chosen], block.rows.decode[chosen]
    # The same-dtype reference's error in one row is a single draw, so it counts only where it is above the typical one.
    finite = floors[np.isfinite(floors)]
    typical = max(_median(finite) if len(finite) else 0, block.unit)
    rows = block.error[chosen] / np.maximum(floors, typical)
    parts = {"prefill": ~decode, "decode": decode}
    is_group = (request, slot) != (None, None)
    if is_group and decode.any() and not decode.all():
        parts[_ALL_STEPS] = np.ones_like(decode)  # A short request may have too few rows in either.
    phases = []
    for name, part in parts.items():
        if count := int(part.sum()):
            draws = count if request is not None else _distinct_rows(block, chosen[part])
            gain = _median(gains[part]) - bias if draws >= LEAST_FOR_GAIN else 0.0
            score = float(np.linalg.norm(rows[part].astype(float))) / count**0.5
            limit, gain_limit = (
                for_sample(limits.block, limits.row, draws),
                for_sample(limits.gain, limits.row / 2, draws),
            )
            gain_unit = max(block.unit, typical * block.gain_share)
            if block.sums_in_16_bits:  # The floor has half a unit for each term, and a lost term may be a whole one.
                gain_unit = max(gain_unit, 2 * _median(floors[part]))
            if is_group:
                standard_error = _OF_A_MEDIAN * _gain_scatter(block) / draws**0.5
                gain_limit = max(gain_limit, GAIN_SIGMAS * standard_error / gain_unit)
            phases.append(Phase(name, score, limit, gain, gain_unit, gain_limit, request, slot))
    return rows, phases


@lru_cache(maxsize=1)
def _gain_scatter(block: Block) -> float:
    """Return the standard deviation of one row's gain. Neighbours share a change of scale, so that adds nothing."""
    return _median(np.abs(np.diff(block.gain))) / _OF_A_DIFFERENCE if len(block.gain) > 1 else 0.0


def _distinct_rows(block: Block, chosen: np.ndarray) -> int:
    """Count a row once where requests with the same tokens repeat it, since its rounding is then the same too."""
    columns = (block.rows.position, block.error, block.gain)
    return len(set(zip(*(column[chosen].tolist() for column in columns), strict=True)))


def _median(values: np.ndarray) -> float:
    """Return the median.

    Ten times as quick as numpy's on a few values, and there is a call for each request of each block.
    """
    ordered = np.sort(values)
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
