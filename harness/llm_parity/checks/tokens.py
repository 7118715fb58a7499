"""Tokens: a differing greedy token is a fault only where the truth's margin is more than noise explains."""

import math
from collections.abc import Callable

from llm_parity.checks import limits as fixed
from llm_parity.checks.limits import Limits, is_within
from llm_parity.checks.result import CheckResult, not_run, times
from llm_parity.records.finding import Finding, error
from llm_parity.records.measurements import Measurements, Position


def noise_at(measured: Measurements) -> Callable[[Position], float]:
    """The twin's error at one position is a single draw, so it counts only where it is above the typical one."""
    floors = sorted(position.error_floor for position in measured.positions if position.twin_finite)
    typical = max(floors[len(floors) // 2] if floors else 0, measured.unit)
    return lambda position: max(position.error_floor if position.twin_finite else 0, typical)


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
            findings.append(error("tokens", "token-outside-nucleus", f"{start}, which top-p rules out."))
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
    if draws := [position.draw for position in measured.positions if position.draw]:
        spread = math.sqrt(sum(draw.variance for draw in draws) + 4)  # With few draws, the sum is far from normal.
        sigmas = metrics["sampling_sigmas"] = sum(draw.deviation for draw in draws) / spread
        if not is_within(abs(sigmas), fixed.SAMPLING_SIGMAS):
            text = (
                f"The {len(draws)} sampled tokens are {'likelier' if sigmas > 0 else 'less likely'} than draws at this "
                f"temperature and top-p would be, by {abs(sigmas):.1f} standard deviations. Look at the sampler."
            )
            findings.append(error("tokens", "sampling-distribution", text))
    return CheckResult("tokens", findings, metrics, requests=frozenset(position.request for position in faults))
