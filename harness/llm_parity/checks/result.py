"""What a check returns."""

from dataclasses import dataclass, field

import numpy as np

from llm_parity.records.finding import CheckState, Finding, did_not_run, errors_in


@dataclass(frozen=True)
class CheckResult:
    check: str
    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    ran: bool = True
    requests: frozenset[int] = frozenset()
    """Those that it failed on, where it can tell."""

    @property
    def state(self) -> CheckState:
        return "failed" if errors_in(self.findings) else "passed" if self.ran else "not-run"


def not_run(check: str, reason: str) -> CheckResult:
    return CheckResult(check, [did_not_run(check, reason)], ran=False)


def times(score: float, limit: float) -> str:
    shown = f"{score:,.0f}" if score >= 100 else f"{score:.1f}"
    return f"{shown} times the noise floor (limit {round(limit, 1):g})"


def percent(share: float) -> str:
    """In float32 a fault can be a few parts in a million, which must not read as 0.0%."""
    if share < 0.00995:
        return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-") + "%"
    return f"{share:.1%}"
