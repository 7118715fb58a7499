"""Logits: log-probability error and KL divergence against the truth, as multiples of the twin's."""

from itertools import groupby
from statistics import fmean

from llm_parity.checks.limits import LEAST_FOR_KL, Limits, for_sample
from llm_parity.checks.outcome import Outcome, not_run, times
from llm_parity.checks.tokens import noise_at
from llm_parity.records.finding import error, listing
from llm_parity.records.measurements import Measurements, Position


def check_logits(measured: Measurements, limits: Limits) -> Outcome:
    positions = [position for position in measured.positions if position.error is not None and position.finite]
    if not positions:
        return not_run("logits", "the engine gave no finite log-probabilities")
    noise = noise_at(measured)

    def score(group: list[Position]) -> float:
        return fmean((position.error or 0) / noise(position) for position in group)

    def limit(count: int) -> float:
        return for_sample(limits.logprob, limits.position, count)

    by_request = {request: list(group) for request, group in groupby(positions, lambda position: position.request)}
    worst = max(positions, key=lambda position: score([position]))
    kl = fmean(position.kl or 0 for position in positions)
    kl_floor = max(fmean(position.kl_floor * position.twin_finite for position in positions), measured.unit**2)
    metrics = {
        "logprob_rms": fmean((position.error or 0) ** 2 for position in positions) ** 0.5,
        "logprob_score": score(positions),
        "position_score": score([worst]),
        "kl": kl,
        "kl_ratio": kl / kl_floor,
    }
    failing = {request for request, group in by_request.items() if score(group) > limit(len(group))}
    failing |= {position.request for position in positions if score([position]) > limits.position}
    findings = []
    if score(positions) > limit(len(positions)) or failing:
        if score(positions) > limit(len(positions)):
            text = f"Log-probability error (rms {metrics['logprob_rms']:.2g}) is {times(score(positions), limit(len(positions)))}"
        elif score([worst]) > limits.position:
            text = f"At token {worst.index} of request {worst.request}, log-probability error is "
            text += times(score([worst]), limits.position)
        else:
            group = by_request[min(failing)]
            text = f"Log-probability error in request {min(failing)} is {times(score(group), limit(len(group)))}"
        only = f". Of {len(by_request)} requests it shows in {listing(sorted(failing), 8)}" * (
            0 < len(failing) < len(by_request)
        )
        findings.append(error("logits", "logprob-error", f"{text}{only}."))
    kl_limit = for_sample(limits.kl, limits.position**2, len(positions))
    if len(positions) >= LEAST_FOR_KL and metrics["kl_ratio"] > kl_limit:
        findings.append(
            error("logits", "kl-divergence", f"KL divergence ({kl:.2g}) is {times(kl / kl_floor, kl_limit)}.")
        )
    if measured.prompt_errors:
        misses, floors = zip(*measured.prompt_errors, strict=True)
        ratio = fmean(misses) / max(fmean(floors), fmean(map(noise, positions)))
        if ratio > limit(len(misses)):
            text = f"The error of the prompts' log-probabilities is {times(ratio, limit(len(misses)))}."
            findings.append(error("logits", "prompt-logprob-error", text))
    return Outcome("logits", findings, metrics, requests=frozenset(failing))
