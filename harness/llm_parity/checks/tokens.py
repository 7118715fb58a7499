"""Tokens: a differing greedy token is a fault only where the FP32 reference's margin is more than noise explains."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median_high

from llm_parity.checks import limits as fixed
from llm_parity.checks.limits import Limits, is_within
from llm_parity.checks.result import CheckResult, not_run, times
from llm_parity.records.finding import Finding, error
from llm_parity.records.measurements import Measurements, Position
from llm_parity.records.symptoms import in_requests

_LEAST_FOR_OWN_NOISE = 16


def by_request(positions: Iterable[Position]) -> dict[int, list[Position]]:
    groups = defaultdict(list)
    for position in positions:
        groups[position.request].append(position)
    return groups


def noise_at(measured: Measurements) -> Callable[[Position], float]:
    """Return each position's noise. Its own floor is a single draw, and counts only if above the typical one.

    Where a request has enough positions to tell its own, noisier requests do not raise it.
    """

    def typical(positions: list[Position]) -> float:
        floors = [position.error_floor for position in positions if position.same_dtype_finite]
        return max(median_high(floors) if floors else 0, measured.unit)

    of_all = typical(measured.positions)
    groups = by_request(measured.positions).items()
    of_request = {
        request: min(typical(group), of_all) for request, group in groups if len(group) >= _LEAST_FOR_OWN_NOISE
    }
    return lambda position: max(
        position.error_floor if position.same_dtype_finite else 0, of_request.get(position.request, of_all)
    )


def faulty_positions(measured: Measurements, limits: Limits) -> list[Position]:
    noise = noise_at(measured)

    def is_fault(position: Position) -> bool:
        allowed = limits.margin * noise(position)
        if position.draw is None:
            return not (is_within(position.margin, allowed) and is_within(position.own_margin, fixed.OWN_MARGIN))
        # Noise moves the edge of the nucleus too, by a small share of the probability.
        draw = position.draw
        return not (is_within(draw.below_edge, allowed) or is_within(draw.excess_mass, noise(position) / 10))

    return [position for position in measured.positions if position.finite and is_fault(position)]


def check_tokens(measured: Measurements, limits: Limits, show: Callable[[int], str]) -> CheckResult:
    if not measured.positions:
        return not_run("tokens", "the engine generated no token that could be compared")
    noise, faults = noise_at(measured), faulty_positions(measured, limits)
    findings: list[Finding] = []
    if faults:
        first = faults[0]
        start = (
            f"{len(faults)} of {len(measured.positions)} tokens are wrong beyond noise. In request {first.request}, "
        )
        start += f"token {first.index} is {show(first.token)!r}"
        if first.draw:
            findings.append(error("tokens", "token-outside-nucleus", f"{start}, which top-k or top-p rules out."))
        elif first.margin > limits.margin * noise(first):
            rest = f"where the reference prefers {show(first.truth_top[0][0])!r} by {first.margin:.2g} nats"
            score = times(first.margin / noise(first), limits.margin)
            findings.append(error("tokens", "token-differs", f"{start}, {rest}: {score}."))
        else:
            rest = "which is not the engine's own likeliest token. Look at its sampler, and at penalties set by default"
            findings.append(error("tokens", "token-not-greedy", f"{start}, {rest}."))
    greedy = [position for position in measured.positions if position.draw is None]
    metrics = {"margin_score": max(position.margin / noise(position) for position in greedy)} if greedy else {}
    if greedy:
        metrics["token_agreement"] = sum(position.margin == 0 for position in greedy) / len(greedy)
    symptoms = [
        in_requests("tokens", code, (position.request for position in faults if _code_of(position) == code))
        for code in dict.fromkeys(map(_code_of, faults))
    ]
    if drawn := [position for position in measured.positions if position.draw]:
        metrics["sampling_sigmas"] = _sigmas(drawn)
        groups = by_request(drawn)
        limit = fixed.SAMPLING_SIGMAS + math.log10(len(groups))
        wrong = [group for group in groups.values() if not is_within(abs(_sigmas(group)), limit)]
        if not is_within(abs(_sigmas(drawn)), fixed.SAMPLING_SIGMAS):
            wrong.insert(0, drawn)
        if wrong:
            sigmas, whose = _sigmas(wrong[0]), "" if wrong[0] is drawn else f" of request {wrong[0][0].request}"
            text = (
                f"The {len(wrong[0])} sampled tokens{whose} are {'likelier' if sigmas > 0 else 'less likely'} than "
                f"draws at this temperature and top-p would be, by {abs(sigmas):.1f} standard deviations. "
                "Look at the sampler."
            )
            findings.append(error("tokens", "sampling-distribution", text))
            symptoms.append(in_requests("tokens", "sampling-distribution", (p.request for ps in wrong for p in ps)))
    return CheckResult("tokens", findings, metrics, symptoms=symptoms)


def _code_of(fault: Position) -> str:
    """Return the finding's code.

    A token that the engine's own logits rule out is the sampler's doing, whatever else is wrong.
    """
    if fault.draw:
        return "token-outside-nucleus"
    return "token-differs" if is_within(fault.own_margin, fixed.OWN_MARGIN) else "token-not-greedy"


def _sigmas(positions: list[Position]) -> float:
    draws = [position.draw for position in positions if position.draw]
    spread = math.sqrt(sum(draw.variance for draw in draws) + 4)  # With few draws, the sum is far from normal.
    return sum(draw.deviation for draw in draws) / spread
