"""Findings and verdicts."""

from collections.abc import Iterable
from typing import Literal, get_args

from llm_parity.records.base import Record, stored_only_if_set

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
    is_cause: bool = stored_only_if_set(False)
    """It explains the case's other errors."""
    mend: tuple[str, ...] = stored_only_if_set(())
    """The arguments with which `parity repair` fixes it."""
    reason: str | None = stored_only_if_set(None)
    """Why the check did not run."""
    ending: str | None = stored_only_if_set(None)
    """How the engine failed: the name of its exception or signal, or `hung`."""
    switch: str | None = stored_only_if_set(None)
    """The engine's argument that fixes it, once that is true."""


def error(check: str, code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check=check, severity="error", code=code, where=where, message=message)


def warning(check: str, code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check=check, severity="warning", code=code, where=where, message=message)


def info(check: str, code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check=check, severity="info", code=code, where=where, message=message)


def did_not_run(check: str, reason: str) -> Finding:
    return info(check, "not-run", f"Did not run: {reason}.").but(reason=reason)


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    """Sort errors first, and among them causes before symptoms."""

    def rank(finding: Finding) -> tuple[int, int]:
        if finding.severity != "error":
            return get_args(Severity).index(finding.severity), 0
        if finding.is_cause:
            return 0, 0 if finding.check == "checkpoint" else 1
        return 0, {"checkpoint": 2, "tokens": 4, "logits": 4, "layer-logits": 4, "pooling": 4, "coverage": 5}.get(
            finding.check, 3
        )

    return sorted(findings, key=rank)


def first_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    firsts: dict[tuple[str, Severity], Finding] = {}
    for finding in findings:
        firsts.setdefault((finding.code, finding.severity), finding)
    return list(firsts.values())


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def listing(names: Iterable[object], most: int = 4) -> str:
    """Return names for a message, cut short."""
    every = list(map(str, names))
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict. No verdict at all is no pass."""
    present = set(verdicts)
    return next((verdict for verdict in (*FAILURES, *UNJUDGED, "pass") if verdict in present), "inconclusive")


def exit_code(verdict: Verdict) -> int:
    return 1 if verdict in FAILURES else 125 if verdict in UNJUDGED else 0
