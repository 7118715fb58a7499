"""A job summary."""

from llm_parity.records.report import Report
from llm_parity.report import diagnosis, reach
from llm_parity.report.headline import headline
from llm_parity.report.plain_text import code_block, markdown

_MOST_DIAGNOSES = 20  # GitHub drops a summary of over 1 MB.


def summary(report: Report) -> str:
    def table(header: list[str], rows: list[list[str]]) -> str:
        return "\n".join("| " + " | ".join(map(markdown, row)) + " |" for row in (header, ["---"] * len(header), *rows))

    engines = "; ".join(dict.fromkeys(map(diagnosis.engine_line, report.cases)))
    parts = [
        f"# {markdown(report.title)}: {headline(report)[1]}",
        markdown(f"{diagnosis.tally(report)}. Engine: {engines}. Hardware: {report.hardware.kind}."),
        *(f"**{markdown(line)}**" for line in diagnosis.stand_ins(report)),
    ]
    failing = [case for case in report.cases if case.verdict != "pass" and not case.known_fault]
    if failing:
        parts += ["## Failures", *(code_block(diagnosis.diagnosis(case)) for case in failing[:_MOST_DIAGNOSES])]
    if report.baseline:
        changed = [[change.kind, change.case, change.detail] for change in report.changes if change.kind != "unchanged"]
        parts += [f"## Changes since {markdown(diagnosis.baseline_name(report))}"]
        parts += [table(["Change", "Case", "Detail"], changed) if changed else "None."]
    if covered := reach.covered(report.cases):
        left = "\n".join(f"- {markdown(text)}" for text in reach.not_covered(report.cases))
        parts += ["## Coverage", markdown(f"Covered: {covered}."), *(["Not covered:", left] if left else [])]
    if report.left_out:
        parts += ["## Left out", table(["Case", "Why"], [[item.case, item.reason] for item in report.left_out])]
    header = ["Case", "Verdict", "Positions", "KL", "Tokens agree", "Checks not run"]
    rows = [
        [case.id, diagnosis.label(case), *diagnosis.figures(case), ", ".join(diagnosis.checks_not_run(case))]
        for case in report.cases
    ]
    rows += [[name, "not run", "–", "–", "–", "all"] for name in report.pending]
    return "\n\n".join([*parts, "## Cases", table(header, rows)]) + "\n"
