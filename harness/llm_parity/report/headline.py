"""Can this ship? The answer in one line, as every kind of report gives it."""

from llm_parity.records.report import PLANTED, Report
from llm_parity.report.diagnosis import level_note


def headline(report: Report) -> tuple[str, str]:
    """Return a state (pass, fail or open), and its words."""
    if report.verdict not in ("pass", "inconclusive", "unsupported"):
        return "fail", f"Fails: {report.verdict}"
    if report.lost_coverage:
        return "fail", "Fails: coverage was lost"
    if report.verdict != "pass":
        return "open", f"No judgement: {'some cases did not run' if report.pending else report.verdict}"
    if any(case.stand_in_for for case in report.cases):
        return "open", f"Passes{_level(report)}, on a stand-in model only"
    if report.comparison:
        how = "are identical" if report.comparison.identical else "differ, and the second is no worse"
        return "pass", f"Passes{_level(report)}: the two engines {how}"
    known = any(case.known_fault not in (None, PLANTED) for case in report.cases)
    return "pass", f"Passes{_level(report)}" + (", but for known faults" if known else "")


def _level(report: Report) -> str:
    passed = [case for case in report.cases if case.verdict == "pass"]
    note, lower = level_note(passed), sum(case.coverage.level != "blocks" for case in passed)
    if note is None:
        return ""
    return f" ({note})" if lower == len(passed) else f" ({note}; {lower} of {len(passed)} passes are below blocks)"
