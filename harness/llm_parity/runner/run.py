"""Runs a list of cases into a run folder."""

from collections.abc import Callable, Iterable
from pathlib import Path

from llm_parity.errors import SetupError
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding
from llm_parity.records.report import CaseResult, Report
from llm_parity.runner.planning import preflight
from llm_parity.runner.planning.naming import case_id
from llm_parity.runner.run_writer import RunWriter, require_writable
from llm_parity.runner.session import Session, refused
from llm_parity.system.progress import Milestone


def run_cases(
    session: Session,
    cases: list[Case],
    report: Report,
    out: Path | None,
    on_result: Callable[[CaseResult], None] = lambda result: None,
    notes: Iterable[Finding] = (),
) -> Report:
    """All cases are prepared first, so that bad input is refused before an engine loads anything."""
    if out is not None:
        require_writable(out, cases)
    preflight.require_disk(cases)
    session.warm_up(cases[0])
    session.say("Reading the checkpoint")
    prepared, problems = {}, {}
    for index, case in enumerate(cases):
        try:
            prepared[index] = session.prepare(case)
        except SetupError as error:
            problems[index] = str(error)
    writer = RunWriter(report.but(pending=tuple(map(case_id, cases))), out)
    try:
        for index, case in enumerate(cases):
            session.say(Milestone(f"[{index + 1}/{len(cases)}] {case_id(case)}"))
            done = refused(case, problems[index]) if index in problems else session.run_prepared(prepared.pop(index))
            on_result(writer.add(done.result.but(findings=(*done.result.findings, *notes)), done.log))
    finally:
        writer.finish()
    return writer.report
