"""Logits per layer: how a fault grows with depth."""

from statistics import median

from llm_parity.checks.limits import Limits, is_within
from llm_parity.checks.result import CheckResult, times
from llm_parity.records.finding import error
from llm_parity.records.measurements import Measurements
from llm_parity.records.symptoms import in_requests


def check_layer_logits(measured: Measurements, limits: Limits) -> CheckResult:
    typical = max(median(depth.error_floor for depth in measured.depths), measured.unit)
    scores = [depth.error / max(depth.error_floor, typical) for depth in measured.depths]
    limit = max(limits.depth, limits.logprob_for(len(measured.positions) or 1))
    findings = []
    if over := [at for at, score in enumerate(scores) if not is_within(score, limit)]:
        first, last = measured.depths[over[0]], measured.depths[-1]
        text = (
            f"Read through the head, the hidden states part after {first.name}, at {times(scores[over[0]], limit)}. "
            f"KL is {first.kl:.2g} there and {last.kl:.2g} at the end, where {last.agreement:.0%} of top tokens agree."
        )
        findings.append(error("layer-logits", "hidden-states-part", text))
    symptoms = [in_requests("layer-logits", finding.code, ()) for finding in findings]
    return CheckResult("layer-logits", findings, {"depth_score": max(scores)}, symptoms=symptoms)
