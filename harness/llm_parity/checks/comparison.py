"""Comparison: is a second engine further from the FP32 reference than a first, on the same tokens?"""

from collections import defaultdict
from collections.abc import Iterator

from llm_parity.checks.block_scores import Phase, Scored, request_phases, score_blocks
from llm_parity.checks.limits import WORSE_ERROR, WORSE_GAIN, Limits, is_within
from llm_parity.checks.logits import logprob_scores
from llm_parity.checks.result import percent
from llm_parity.records.evidence import BlockPair
from llm_parity.records.finding import Finding, error
from llm_parity.records.measurements import Measurements

_MOST_FINDINGS = 4


def _paired(first: Measurements, second: Measurements, limits: Limits) -> dict[str, list[tuple[Scored, Scored]]]:
    """Return, for each module, the steps of it that both engines showed."""

    def by_step(measured: Measurements) -> dict[tuple[str, str, str | None], Scored]:
        return {(s.block.name, s.block.kind, s.block.step): s for s in score_blocks(measured.blocks, limits)}

    pairs, seconds = defaultdict(list), by_step(second)
    for key, scored in by_step(first).items():
        if key in seconds:
            pairs[key[0]].append((scored, seconds[key]))
    return pairs


def block_pairs(first: Measurements, second: Measurements, limits: Limits) -> tuple[BlockPair, ...]:
    pairs = []
    for name, steps in _paired(first, second, limits).items():
        sides = list(zip(*steps, strict=True))
        first_error, other = (sum(float(step.block.error.mean()) for step in side) for side in sides)
        scores = [float(f"{min(1e30, max(p.score for step in side for p in step.phases)):.3g}") for side in sides]
        nearer = None if first_error == other else "first" if first_error < other else "second"
        pairs.append(
            BlockPair.model_validate({"name": name, "first": scores[0], "second": scores[1], "nearer": nearer})
        )
    return tuple(pairs)


def where_worse(first: Measurements, second: Measurements, limits: Limits) -> list[Finding]:
    findings = []
    for name, steps in _paired(first, second, limits).items():
        phases = (pair for first_step, other in steps for pair in _same_rows(first_step, other, limits))
        if how := next((text for first_phase, other in phases for text in _how_worse(first_phase, other)), None):
            findings.append(error("comparison", "worse-than-first", f"{how}.", name))
    return findings[:_MOST_FINDINGS] or list(_worse_outputs(first, second, limits))


def _same_rows(first: Scored, second: Scored, limits: Limits) -> Iterator[tuple[Phase, Phase]]:
    """Pair the scores over all requests, and over each.

    Two engines may batch them differently, so their places do not pair.
    """
    sides = [
        {(phase.name, phase.request): phase for phase in (*item.phases, *request_phases(item, limits))}
        for item in (first, second)
    ]
    return ((phase, sides[1][key]) for key, phase in sides[0].items() if key in sides[1])


def _how_worse(first: Phase, second: Phase) -> Iterator[str]:
    change, where = second.gain - first.gain, "" if second.request is None else f"in request {second.request}, "
    moved = abs(change) / second.gain_unit
    if abs(second.gain) > abs(first.gain) and not is_within(moved, WORSE_GAIN * second.gain_limit):
        size = f"{percent(abs(change))} {'larger' if change > 0 else 'smaller'}"
        yield f"{where}its output is {size} on the second engine than on the first, and so further from FP32"
    if not is_within(second.score / max(first.score, 1), WORSE_ERROR * second.limit):
        yield f"{where}its error is {second.score:.1f} times the noise floor here, and {first.score:.1f} on the first"


def _worse_outputs(first: Measurements, second: Measurements, limits: Limits) -> Iterator[Finding]:
    if first.free_routing or second.free_routing:
        return
    firsts, seconds = logprob_scores(first), logprob_scores(second)
    own_limits = limits.for_groups(len(seconds) or 1)
    for request in sorted(firsts.keys() & seconds.keys(), key=lambda request: -1 if request is None else request):
        (first_error, _), (other, count) = firsts[request], seconds[request]
        if not is_within(other / max(first_error, 1), WORSE_ERROR * own_limits.logprob_for(count)):
            where = "" if request is None else f" in request {request}"
            text = f"Log-probability error{where} is {other:.1f} times the noise floor here"
            text += f", and {first_error:.1f} on the first"
            yield error("comparison", "worse-than-first", f"{text} engine.")
            return
