"""Comparison: is a second engine further from the truth than a first, on the same tokens?"""

from collections import defaultdict
from collections.abc import Iterator

from llm_parity.checks.layers import Phase, Scored, score_blocks
from llm_parity.checks.limits import WORSE_ERROR, WORSE_GAIN, Limits, is_within
from llm_parity.checks.logits import check_logits
from llm_parity.checks.result import percent
from llm_parity.records.evidence import BlockPair
from llm_parity.records.finding import Finding, error
from llm_parity.records.measurements import Measurements

_MOST_FINDINGS = 4


def _paired(first: Measurements, second: Measurements, limits: Limits) -> dict[str, list[tuple[Scored, Scored]]]:
    """For each module, the steps of it that both engines showed."""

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
        one, other = (sum(float(step.block.error.mean()) for step in side) for side in sides)
        scores = [float(f"{min(1e30, max(p.score for step in side for p in step.phases)):.3g}") for side in sides]
        nearer = None if one == other else "first" if one < other else "second"
        pairs.append(
            BlockPair.model_validate({"name": name, "first": scores[0], "second": scores[1], "nearer": nearer})
        )
    return tuple(pairs)


def where_worse(first: Measurements, second: Measurements, limits: Limits) -> list[Finding]:
    findings = []
    for name, steps in _paired(first, second, limits).items():
        phases = [(a, b) for one, other in steps for a in one.phases for b in other.phases if a.name == b.name]
        if how := next((text for one, other in phases for text in _how_worse(one, other)), None):
            findings.append(error("comparison", "worse-than-first", f"{how}.", name))
    return findings[:_MOST_FINDINGS] or list(_worse_outputs(first, second, limits))


def _how_worse(first: Phase, second: Phase) -> Iterator[str]:
    change = second.gain - first.gain
    moved = abs(change) / second.gain_unit
    if abs(second.gain) > abs(first.gain) and not is_within(moved, WORSE_GAIN * second.gain_limit):
        size = f"{percent(abs(change))} {'larger' if change > 0 else 'smaller'}"
        yield f"its output is {size} on the second engine than on the first, and so further from the truth"
    if not is_within(second.score / max(first.score, 1), WORSE_ERROR * second.limit):
        yield f"its error is {second.score:.1f} times the noise floor here, and {first.score:.1f} on the first engine"


def _worse_outputs(first: Measurements, second: Measurements, limits: Limits) -> Iterator[Finding]:
    one, other = (check_logits(side, limits).metrics.get("logprob_score") for side in (first, second))
    if one is None or other is None or first.free_routing or second.free_routing:
        return
    if not is_within(other / max(one, 1), WORSE_ERROR * limits.logprob_for(len(second.positions))):
        text = f"Log-probability error is {other:.1f} times the noise floor here, and {one:.1f} on the first engine."
        yield error("comparison", "worse-than-first", text)
