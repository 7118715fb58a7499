"""Runs a list of cases into a run folder."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.errors import SetupError
from llm_parity.pipeline.case import prepare_case, run_prepared
from llm_parity.pipeline.outcomes import CASE_ERRORS, Finished, not_started
from llm_parity.pipeline.planning import preflight
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.run_writer import RunWriter, require_writable
from llm_parity.pipeline.session import Session
from llm_parity.pipeline.time_left import TimeLeft, guess_seconds
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding
from llm_parity.records.report import CaseResult, Report
from llm_parity.system.progress import Milestone

if TYPE_CHECKING:
    from llm_parity.pipeline.planning.prepare import PreparedCase


def run_cases(
    session: Session,
    cases: list[Case],
    report: Report,
    out: Path | None,
    on_result: Callable[[CaseResult], None] = lambda result: None,
    notes: Iterable[Finding] = (),
) -> Report:
    if out is not None:
        require_writable(out, cases)
    waiting = prepare_all(session, cases)
    guesses = [
        0.0 if isinstance(ready := waiting[case_id(case)], Exception) else guess_seconds(ready) for case in cases
    ]
    writer = RunWriter(report.but(pending=tuple(map(case_id, cases))), out, say=session.say)

    def take_prepared(case: Case) -> "PreparedCase":
        prepared = waiting.pop(case_id(case))
        if isinstance(prepared, Exception):
            raise prepared
        return prepared

    try:
        for done in run_in_turn(session, cases, take_prepared, guesses):
            on_result(writer.add(done.result.but(findings=(*done.result.findings, *notes)), done.log))
    finally:
        writer.finish()
    return writer.report


def run_in_turn(
    session: Session, cases: list[Case], prepare: "Callable[[Case], PreparedCase]", guesses: list[float] | None = None
) -> Generator[Finished, None, None]:
    """Yield each case's result, in order. A case that cannot start does not stop the others."""
    time_left = TimeLeft(len(cases), guesses)
    if opening := time_left.opening():
        session.say(Milestone(opening))
    for number, case in enumerate(cases, start=1):
        session.say(Milestone(f"[{number}/{len(cases)}] {case_id(case)}{time_left.after(number - 1)}"))
        try:
            session.engines.warm_up(case)
            yield run_prepared(session, prepare(case))
        except CASE_ERRORS as error:
            yield not_started(case, error)


def prepare_all(
    session: Session, cases: list[Case], needs_reference: bool = True
) -> "dict[str, PreparedCase | Exception]":
    """Prepare each case, by its id. Bad input is raised before an engine loads; what the machine lacks is returned."""
    preflight.require_disk(cases)
    session.engines.warm_up(cases[0])
    session.say("Reading the checkpoint")
    prepared: dict[str, PreparedCase | Exception] = {}
    for case in cases:
        try:
            prepared[case_id(case)] = prepare_case(session, case, needs_reference)
        except (SetupError, OSError) as error:
            prepared[case_id(case)] = error
    return prepared
