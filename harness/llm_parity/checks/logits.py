"""Logits: log-probability error and KL divergence against the FP32 reference, as multiples of the noise floor."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from llm_parity.checks.limits import GROSS_KL, Limits, for_sample, is_within
from llm_parity.checks.result import CheckResult, in_slot, not_run, times
from llm_parity.checks.tokens import by_request, noise_at
from llm_parity.records.finding import error, listing
from llm_parity.records.measurements import Measurements, Position, PromptError
from llm_parity.records.symptoms import in_requests

Noise = Callable[[Position], float]
IsOver = Callable[[list[Position]], bool]


def check_logits(measured: Measurements, limits: Limits) -> CheckResult:
    positions = [position for position in measured.positions if position.error is not None and position.finite]
    if not positions:
        return not_run("logits", "the engine gave no finite log-probabilities")
    noise = noise_at(measured)
    parts = _errors(positions, noise, limits), _divergence(positions, noise, limits), _prompts(measured, noise, limits)
    return CheckResult(
        "logits",
        [finding for part in parts for finding in part.findings],
        {name: value for part in parts for name, value in part.metrics.items()},
        symptoms=[symptom for part in parts for symptom in part.symptoms],
    )


def logprob_scores(measured: Measurements) -> dict[int | None, tuple[float, int]]:
    """Return the score and the number of positions of each request, and under None of all."""
    positions, noise = [p for p in measured.positions if p.error is not None and p.finite], noise_at(measured)
    groups = [(None, positions), *by_request(positions).items()]
    return {request: (_score(group, noise), len(group)) for request, group in groups if group}


def check_gross_divergence(measured: Measurements, arithmetic: str) -> CheckResult:
    """Stand in for `check_logits`, with arithmetic that the same-dtype reference cannot copy."""
    divergences = [position.kl for position in measured.positions if position.kl is not None and position.finite]
    metrics = {"kl": fmean(divergences)} if divergences else {}
    if metrics and not is_within(metrics["kl"], GROSS_KL):
        text = f"KL divergence is {metrics['kl']:.2g}, more than {arithmetic} can explain (limit {GROSS_KL:g})."
        symptom = in_requests("logits", "gross-divergence", by_request(measured.positions))
        return CheckResult("logits", [error("logits", "gross-divergence", text)], metrics, symptoms=[symptom])
    outcome = ", and found no gross fault" if metrics else ""
    return replace(not_run("logits", f"the harness has no noise floor for {arithmetic}{outcome}"), metrics=metrics)


def is_wrong_throughout(measured: Measurements, limits: Limits) -> bool:
    """Return whether three positions in four are over the limit, which a few choices of experts do not explain."""
    noise = noise_at(measured)
    scores = sorted(position.error / noise(position) for position in measured.positions if position.error is not None)
    return bool(scores) and not is_within(scores[len(scores) // 4], limits.logprob_for(len(scores)))


def _score(group: list[Position], noise: Noise) -> float:
    return fmean((position.error or 0) / noise(position) for position in group)


def _by_slot(positions: Iterable[Position]) -> dict[int, list[Position]]:
    groups = defaultdict(list)
    for position in positions:
        if position.slot:
            place, is_last = position.slot
            for slot in (place, -1) if is_last else (place,):
                groups[slot].append(position)
    return groups


def _failing(positions: list[Position], wrong: Iterable[list[Position]], is_over: IsOver) -> set[int]:
    """Return the requests of the wrong groups, or all where the others are wrong too when taken together."""
    failing = {position.request for group in wrong for position in group}
    rest = [position for position in positions if position.request not in failing]
    return {position.request for position in positions} if rest and is_over(rest) else failing


def _errors(positions: list[Position], noise: Noise, limits: Limits) -> CheckResult:
    """Judge the errors over all positions, over each group, and at each position, since pooling hides one bad row."""
    count = len(by_request(positions))
    each = limits.for_groups(count)

    def limit_of(group: list[Position]) -> float:
        draws = len({(p.index, p.error) for p in group})  # Requests with the same tokens repeat their rounding too.
        return (limits if group is positions or len(group) == 1 else each).logprob_for(draws)

    def is_over(group: list[Position]) -> bool:
        return not is_within(_score(group, noise), limit_of(group))

    worst, rms = max(positions, key=lambda p: _score([p], noise)), fmean((p.error or 0) ** 2 for p in positions) ** 0.5
    wrong = {f"in request {request}": group for request, group in by_request(positions).items() if is_over(group)}
    spoilt = {group[0].request for group in wrong.values()}  # They would spoil the others that had their place.
    slots = _by_slot(position for position in positions if position.request not in spoilt)
    wrong |= {in_slot(slot): group for slot, group in slots.items() if is_over(group)}
    failing = _failing(positions, [*wrong.values(), *([p] for p in positions if is_over([p]))], is_over)
    groups = {f"(rms {rms:.2g})": positions, **wrong, f"at token {worst.index} of request {worst.request}": [worst]}
    metrics = {"logprob_rms": rms, "logprob_score": _score(positions, noise), "position_score": _score([worst], noise)}
    metrics["logprob_rounding"] = fmean(position.error_floor**2 for position in positions) ** 0.5
    where = next((where for where, group in groups.items() if is_over(group)), None)
    if where is None:
        return CheckResult("logits", [], metrics)
    text = f"Log-probability error {where} is {times(_score(groups[where], noise), limit_of(groups[where]))}."
    if 0 < len(failing) < count:
        text += f" It shows in request{'s' * (len(failing) > 1)} {listing(sorted(failing), 8)} only."
    return _failed("logprob-error", text, failing, metrics)


def _divergence(positions: list[Position], noise: Noise, limits: Limits) -> CheckResult:
    requests = by_request(positions)
    each = limits.for_groups(len(requests))

    def is_over(group: list[Position]) -> bool:
        return not is_within(*_kl_score(group, noise, limits if group is positions else each)[1:])

    kl, ratio, _ = _kl_score(positions, noise, limits)
    metrics, wrong = {"kl": kl, "kl_ratio": ratio}, [group for group in requests.values() if is_over(group)]
    if is_over(positions):
        text = f"KL divergence ({kl:.2g}) is {times(*_kl_score(positions, noise, limits)[1:])}."
    elif wrong:
        kl, ratio, limit = _kl_score(wrong[0], noise, each)
        text = f"KL divergence in request {wrong[0][0].request} ({kl:.2g}) is {times(ratio, limit)}."
    else:
        return CheckResult("logits", [], metrics)
    return _failed("kl-divergence", text, _failing(positions, wrong, is_over), metrics)


def _kl_score(positions: list[Position], noise: Noise, limits: Limits) -> tuple[float, float, float]:
    """Return the mean KL, its multiple of the floor, and the limit for that.

    A few uncertain positions carry most of the KL, and the noise floor at those is a few draws that may be lucky.
    So the floor is no less than an eighth of what noise of that size gives on average, and the limit goes by
    how many positions really count.
    """
    expected = [
        noise(position) ** 2 / 2 * max(1e-3, 1 - sum(math.exp(2 * value) for _, value in position.truth_top))
        for position in positions
    ]
    floor = max(fmean(position.kl_floor for position in positions), fmean(expected) / 8)
    kl = fmean(position.kl or 0 for position in positions)
    counting = sum(expected) ** 2 / sum(value**2 for value in expected)
    return kl, kl / floor, for_sample(limits.kl, limits.position**2, counting)


def _prompts(measured: Measurements, noise: Noise, limits: Limits) -> CheckResult:
    requests = defaultdict(list)
    for token in measured.prompt_errors:
        requests[token.request].append(token)
    if not requests:
        return CheckResult("logits")
    typical, each = fmean(map(noise, measured.positions)), limits.for_groups(len(requests))

    def scored(tokens: list[PromptError]) -> tuple[float, float]:
        floor = max(fmean(token.floor for token in tokens), typical)
        return fmean(token.error for token in tokens) / floor, each.logprob_for(len(tokens))

    failing = [request for request, tokens in requests.items() if not is_within(*scored(tokens))]
    if not failing and is_within(*scored(measured.prompt_errors)):
        return CheckResult("logits")
    shown = scored(requests[failing[0]] if failing else measured.prompt_errors)
    text = f"The error of the prompts' log-probabilities is {times(*shown)}."
    return _failed("prompt-logprob-error", text, failing or requests, {})


def _failed(code: str, text: str, requests: Iterable[int], metrics: dict[str, float]) -> CheckResult:
    return CheckResult(
        "logits", [error("logits", code, text)], metrics, symptoms=[in_requests("logits", code, requests)]
    )
