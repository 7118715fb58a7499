"""Runs a list of cases into a run folder."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.errors import SetupError
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.in_turn import run_in_turn
from llm_parity.pipeline.planning import preflight
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.run_writer import RunWriter, require_writable
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding
from llm_parity.records.report import CaseResult, Report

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
    writer = RunWriter(report.but(pending=tuple(map(case_id, cases))), out, say=session.say)

    def take_prepared(case: Case) -> "PreparedCase":
        prepared = waiting.pop(case_id(case))
        if isinstance(prepared, Exception):
            raise prepared
        return prepared

    try:
        with contextlib.closing(run_in_turn(session, cases, take_prepared)) as finished:
            for done in finished:
                on_result(writer.add(done.result.but(findings=(*done.result.findings, *notes)), done.log))
    finally:
        writer.finish()
    return writer.report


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
