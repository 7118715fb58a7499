"""Logits: log-probability error and KL divergence against the truth, as multiples of the twin's."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from llm_parity.checks.limits import GROSS_KL, Limits, for_sample, is_within
from llm_parity.checks.result import CheckResult, not_run, times
from llm_parity.checks.tokens import noise_at
from llm_parity.records.finding import Finding, error, listing
from llm_parity.records.measurements import Measurements, Position

Noise = Callable[[Position], float]


def check_logits(measured: Measurements, limits: Limits) -> CheckResult:
    positions = [position for position in measured.positions if position.error is not None and position.finite]
    if not positions:
        return not_run("logits", "the engine gave no finite log-probabilities")
    noise = noise_at(measured)
    errors, divergence = _errors(positions, noise, limits), _divergence(positions, noise, limits)
    findings = [*errors.findings, *divergence.findings, *_prompts(measured, fmean(map(noise, positions)), limits)]
    return CheckResult("logits", findings, errors.metrics | divergence.metrics, requests=errors.requests)


def check_gross_divergence(measured: Measurements, arithmetic: str) -> CheckResult:
    """In place of `check_logits`, for arithmetic that the twin cannot copy."""
    divergences = [position.kl for position in measured.positions if position.kl is not None and position.finite]
    metrics = {"kl": fmean(divergences)} if divergences else {}
    if metrics and not is_within(metrics["kl"], GROSS_KL):
        text = f"KL divergence is {metrics['kl']:.2g}, more than {arithmetic} can explain (limit {GROSS_KL:g})."
        return CheckResult("logits", [error("logits", "gross-divergence", text)], metrics)
    found = ", and found no gross fault" if metrics else ""
    return replace(not_run("logits", f"the harness has no noise floor for {arithmetic}{found}"), metrics=metrics)


def is_wrong_throughout(measured: Measurements, limits: Limits) -> bool:
    """Three positions in four are over the limit, which a few other choices of experts do not explain."""
    noise = noise_at(measured)
    scores = sorted(position.error / noise(position) for position in measured.positions if position.error is not None)
    return bool(scores) and not is_within(scores[len(scores) // 4], limits.logprob_for(len(scores)))


def _errors(positions: list[Position], noise: Noise, limits: Limits) -> CheckResult:
    """Over all positions, over each request, and at each position, since pooling hides one bad row."""

    def score(group: list[Position]) -> float:
        return fmean((position.error or 0) / noise(position) for position in group)

    def is_over(group: list[Position]) -> bool:
        return not is_within(score(group), limits.logprob_for(len(group)))

    requests = {request: list(group) for request, group in groupby(positions, lambda position: position.request)}
    worst, rms = max(positions, key=lambda one: score([one])), fmean((p.error or 0) ** 2 for p in positions) ** 0.5
    failing = {at for at, group in requests.items() if is_over(group) or any(is_over([one]) for one in group)}
    groups = {
        f"(rms {rms:.2g})": positions,
        **{f"in request {at}": group for at, group in requests.items()},
        f"at token {worst.index} of request {worst.request}": [worst],
    }
    findings = []
    if where := next((where for where, group in groups.items() if is_over(group)), None):
        text = (
            f"Log-probability error {where} is {times(score(groups[where]), limits.logprob_for(len(groups[where])))}."
        )
        if 0 < len(failing) < len(requests):
            text += f" It shows in request{'s' * (len(failing) > 1)} {listing(sorted(failing), 8)} only."
        findings.append(error("logits", "logprob-error", text))
    metrics = {"logprob_rms": rms, "logprob_score": score(positions), "position_score": score([worst])}
    metrics["logprob_rounding"] = fmean(position.error_floor**2 for position in positions) ** 0.5
    return CheckResult("logits", findings, metrics, requests=frozenset(failing))


def _divergence(positions: list[Position], noise: Noise, limits: Limits) -> CheckResult:
    """A few uncertain positions carry most of the KL, and the twin's at those is a few draws that may be lucky.

    So the floor is no less than an eighth of what noise of the twin's size gives on average, and the limit goes by
    how many positions really count.
    """
    expected = [
        noise(position) ** 2 / 2 * max(1e-3, 1 - sum(math.exp(2 * value) for _, value in position.truth_top))
        for position in positions
    ]
    floor = max(fmean(position.kl_floor for position in positions), fmean(expected) / 8)
    kl = fmean(position.kl or 0 for position in positions)
    counting = sum(expected) ** 2 / sum(value**2 for value in expected)
    limit = for_sample(limits.kl, limits.position**2, counting)
    text = f"KL divergence ({kl:.2g}) is {times(kl / floor, limit)}."
    findings = [] if is_within(kl / floor, limit) else [error("logits", "kl-divergence", text)]
    return CheckResult("logits", findings, {"kl": kl, "kl_ratio": kl / floor})


def _prompts(measured: Measurements, typical: float, limits: Limits) -> list[Finding]:
    if not measured.prompt_errors:
        return []
    misses, floors = zip(*measured.prompt_errors, strict=True)
    ratio, limit = fmean(misses) / max(fmean(floors), typical), limits.logprob_for(len(misses))
    text = f"The error of the prompts' log-probabilities is {times(ratio, limit)}."
    return [] if is_within(ratio, limit) else [error("logits", "prompt-logprob-error", text)]
