"""Can this ship? The answer in one line, as every kind of report gives it."""

from llm_parity.records.report import PLANTED, Report


def headline(report: Report) -> tuple[str, str]:
    """A state (pass, fail or open), and its words."""
    if report.verdict not in ("pass", "inconclusive", "unsupported"):
        return "fail", f"Fails: {report.verdict}"
    if report.lost_coverage:
        return "fail", "Fails: coverage was lost"
    if report.verdict != "pass":
        return "open", f"No judgement: {'some cases did not run' if report.pending else report.verdict}"
    if any(case.stand_in_for for case in report.cases):
        return "open", "Passes, on a stand-in model only"
    known = any(case.known_fault not in (None, PLANTED) for case in report.cases)
    return "pass", "Passes" + ", but for known faults" * known
