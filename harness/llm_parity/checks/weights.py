"""Weights: what the engine computes with, against the files."""

from dataclasses import replace
from statistics import median

from llm_parity.checks.limits import MOST_TRUNCATION, Limits, is_within
from llm_parity.checks.result import CheckResult, percent, times
from llm_parity.records.finding import Finding, error, info, listing
from llm_parity.records.measurements import Weight
from llm_parity.records.symptoms import in_requests

_MOST_FINDINGS = 6
_UNRELATED = 0.5


def faulty_weights(weights: list[Weight], limits: Limits) -> list[Weight]:
    return [weight for weight in _without_truncation(weights) if is_faulty(weight, limits)]


def is_faulty(weight: Weight, limits: Limits) -> bool:
    return weight.unequal > 0 or _is_beyond_rounding(weight, limits)


def _is_beyond_rounding(weight: Weight, limits: Limits) -> bool:
    whole = is_within(weight.error, limits.weight * weight.floor)
    return not (whole and is_within(weight.worst_row_error, limits.weight_row * weight.floor))


def _without_truncation(weights: list[Weight]) -> list[Weight]:
    """Take the usual change of scale out of the experts' errors.

    An expert rounds at several steps. A kernel that cuts bits off there shrinks every expert alike.
    """
    experts = [weight for weight in weights if weight.is_expert]
    if not experts:
        return weights
    most = MOST_TRUNCATION * min(weight.floor for weight in experts)
    bias = min(0.0, max(-most, median(weight.scale - 1 for weight in experts)))

    def unbiased(weight: Weight) -> Weight:
        across = max(weight.error**2 - (weight.scale - 1) ** 2, 0.0)
        return replace(weight, error=(across + (weight.scale - 1 - bias) ** 2) ** 0.5, scale=weight.scale - bias)

    return [unbiased(weight) if weight.is_expert else weight for weight in weights]


def check_weights(
    weights: list[Weight], missing: list[str], unprobed: list[str], limits: Limits, replayed: bool = True
) -> CheckResult:
    """Judge the audit.

    `missing` are in no file. `unprobed` are in the files, and the engine gave no way to see them.
    """
    weights = _without_truncation(weights)
    faulty = [
        weight for weight in weights if is_faulty(weight, limits) and {weight.name, *weight.covers}.isdisjoint(missing)
    ]
    unloaded = {weight.name for weight in faulty if weight.similarity < _UNRELATED and not weight.equals}
    names = {weight.name for weight in weights}
    text = "it is in no weight file, so the engine computes with whatever its memory held."
    findings = [error("weights", "weight-missing", text, name) for name in missing]
    if len(unloaded) > len(names) / 2:
        text = (
            f"The weights were not loaded: {len(unloaded)} of {len(names)} tensors in the engine bear no relation to "
            "the files. Check load_format, and that the engine reads the kind of weight file that the folder has."
        )
        findings.append(error("weights", "weights-not-loaded", text, faulty[0].name))
    else:
        findings += [_finding(weight, limits) for weight in faulty]
    symptoms = [in_requests("weights", finding.code, (), finding.where) for finding in findings]
    if len(findings) > _MOST_FINDINGS:
        text = f"More tensors are wrong: {listing(finding.where for finding in findings[_MOST_FINDINGS:])}."
        findings = [*findings[:_MOST_FINDINGS], error("weights", "more-weights", text)]
    if unprobed:
        covered = "Block replay covers them" if replayed else "Only the outputs speak for them"
        text = f"The engine holds {listing(unprobed, 2)} in a form of its own. {covered}."
        findings.append(info("weights", "partly-audited", text))
    metrics = {"weight_score": max(weight.error / weight.floor for weight in weights)}
    return CheckResult("weights", findings, metrics, symptoms=symptoms)


def _finding(weight: Weight, limits: Limits) -> Finding:
    engine = "the engine" if weight.rank is None else f"rank {weight.rank}"
    if not _is_beyond_rounding(weight, limits):
        code = "weight-unequal"
        share = percent(weight.unequal)
        text = f"at least {share} of the values that were read from {engine} are not the model's. Sync it"
    elif weight.equals:
        code, text = "weight-swapped", f"{engine} holds the values of {weight.equals} here. Check its mapping of names"
    elif weight.similarity < _UNRELATED and weight.is_expert:  # An expert is probed whole, by what it computes.
        code = "weight-not-loaded"
        text = (
            f"what this expert computes in {engine} bears no relation to the file. Its weights were not loaded, "
            "or its gate and up projections are split otherwise, or it has another activation function"
        )
    elif weight.similarity < _UNRELATED:
        code, text = "weight-not-loaded", f"it was never loaded: what {engine} holds bears no relation to the file"
    elif abs(weight.scale - 1) > 0.8 * weight.error:
        code, text = "weight-altered", f"{engine} holds {weight.scale:.4g} times the file's values"
    else:
        pooled = weight.error > limits.weight * weight.floor
        score = weight.error if pooled else weight.worst_row_error
        code, text = "weight-altered", f"what {engine} holds differs from the file by {percent(score)}"
        text += f"{', most' if pooled else ''} in row {weight.worst_row}: " if weight.worst_row >= 0 else ": "
        text += times(score / weight.floor, limits.weight if pooled else limits.weight_row)
    return error("weights", code, f"{text}.", weight.name)
