"""Findings and verdicts."""

from collections.abc import Iterable
from typing import Literal, get_args

from llm_parity.records.base import Record

Severity = Literal["error", "warning", "info"]
CheckState = Literal["passed", "failed", "not-run"]
Verdict = Literal["pass", "diverged", "gibberish", "load-failed", "crashed", "unsupported", "inconclusive"]

FAILURES: tuple[Verdict, ...] = ("gibberish", "diverged", "crashed", "load-failed")
UNJUDGED: tuple[Verdict, ...] = ("inconclusive", "unsupported")


class Finding(Record):
    check: str
    severity: Severity
    code: str
    where: str | None = None
    message: str


def error(check: str, code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check=check, severity="error", code=code, where=where, message=message)


def warning(check: str, code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check=check, severity="warning", code=code, where=where, message=message)


def info(check: str, code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check=check, severity="info", code=code, where=where, message=message)


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first, and among them causes before symptoms."""

    def rank(finding: Finding) -> tuple[int, bool]:
        symptom = finding.check in ("tokens", "logits", "layer-logits") and not finding.code.startswith("adapter")
        return get_args(Severity).index(finding.severity), symptom and finding.severity == "error"

    return sorted(findings, key=rank)


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def listing(names: Iterable[object], most: int = 4) -> str:
    """Names for a message, cut short."""
    every = list(map(str, names))
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """No verdict at all is no pass."""
    present = set(verdicts)
    return next((verdict for verdict in (*FAILURES, *UNJUDGED, "pass") if verdict in present), "inconclusive")


def exit_code(verdict: Verdict) -> int:
    return 1 if verdict in FAILURES else 125 if verdict in UNJUDGED else 0
