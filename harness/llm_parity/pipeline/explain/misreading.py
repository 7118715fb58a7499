"""Looks for the setting behind a faulty block, among the suspects that are too dear to try in every case."""

import numpy as np

from llm_parity.checks.block_scores import Scored, score_blocks
from llm_parity.checks.limits import Limits
from llm_parity.checks.suspects import followed_suspects
from llm_parity.measure.alignment import Alignment
from llm_parity.measure.captures import Measured
from llm_parity.measure.floors import floor_spread
from llm_parity.measure.suspects.fitting import try_dear_suspects
from llm_parity.measure.suspects.projecting import Bench
from llm_parity.records.finding import Finding
from llm_parity.records.trace import Tap
from llm_parity.reference.models.batch import sequences_of
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference

_ENOUGH_ROWS = 32


def misread_setting(measured: Measured, taps: list[Tap], reference: Reference, limits: Limits) -> Finding | None:
    """Return the suspect that explains the first faulty block, unless the check `layers` has named one."""
    faulty = [item for item in score_blocks(measured.numbers.blocks, limits) if item.is_faulty]
    names = {item.block.name for item in faulty}
    first = next((item for item in faulty if item.faulty_requests and item.block.kind != "choice"), None)
    named = followed_suspects(measured.numbers.suspects, names, limits)
    if first is None or any(first.block.name in followed.blocks for followed in named):
        return None
    request, position = _plainest_rows(first, limits)
    if measured.workload.requests[request].chat:
        return None
    sequences, taps = sequences_of(measured.workload, measured.trace.completions), measured.trace.recorded(taps)
    variant = reference.variant(measured.workload.requests[request].adapter)
    assert isinstance(variant, StreamedReference)
    alignment = Alignment(measured.trace.ranks, taps, measured.workload, sequences)
    sequence = next(sequence for sequence in sequences if sequence.request == request)
    with computing():
        bench = Bench(variant, alignment, taps, floor_spread(reference.spec))
        fits = try_dear_suspects(bench, first.block, sequence, position)
    explaining = (
        followed for followed in followed_suspects(fits, names, limits) if first.block.name in followed.blocks
    )
    return next((followed.finding(is_cause=True) for followed in explaining), None)


def _plainest_rows(item: Scored, limits: Limits) -> tuple[int, int]:
    """Return a request with many wrong rows that come early, and the position of its first."""
    choices = []
    for request in item.faulty_requests:
        own = item.block.rows.request == request
        scores, positions = item.rows[own], item.block.rows.position[own]
        wrong = positions[scores > min(limits.row, np.max(scores)) / 2]
        if len(wrong):
            choices.append((-min(len(wrong), _ENOUGH_ROWS), int(wrong.min()), request))
    _, position, request = min(choices, default=(0, 0, item.faulty_requests[0]))
    return request, position
