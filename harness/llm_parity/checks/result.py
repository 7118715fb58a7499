"""What a check returns."""

from dataclasses import dataclass, field

import numpy as np

from llm_parity.records.finding import CheckState, Finding, did_not_run, errors_in
from llm_parity.records.symptoms import Symptom


@dataclass(frozen=True)
class CheckResult:
    check: str
    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    ran: bool = True
    symptoms: list[Symptom] = field(default_factory=list)

    @property
    def requests(self) -> set[int]:
        """Those that it failed on, where it can tell."""
        return {request for symptom in self.symptoms for request in symptom.requests}

    @property
    def state(self) -> CheckState:
        return "failed" if errors_in(self.findings) else "passed" if self.ran else "not-run"


def not_run(check: str, reason: str) -> CheckResult:
    return CheckResult(check, [did_not_run(check, reason)], ran=False)


def times(score: float, limit: float) -> str:
    shown = f"{score:,.0f}" if score >= 100 else f"{score:.1f}"
    return f"{shown} times the noise floor (limit {round(limit, 1):g})"


def percent(share: float) -> str:
    """Format a share. In float32 a fault can be a few parts in a million, which must not read as 0.0%."""
    if share < 0.00995:
        return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-") + "%"
    return f"{share:.1%}"


def in_slot(slot: int) -> str:
    place = {0: "the first request", -1: "the last request"}.get(slot, f"the request in place {slot + 1}")
    return f"for {place} of each step"
