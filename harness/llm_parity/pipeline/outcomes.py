"""What a case ends with, also one that never reached its engine."""

from dataclasses import dataclass

from llm_parity.engines.registry import engine_name
from llm_parity.errors import InputError, SetupError, describe
from llm_parity.pipeline.machine import this_machine
from llm_parity.pipeline.planning import naming
from llm_parity.records.capture import Answers, Capture, Failure
from llm_parity.records.case import Case
from llm_parity.records.evidence import Evidence
from llm_parity.records.identity import settings_digest
from llm_parity.records.report import CaseResult, EngineIdentity
from llm_parity.system import cache, secrets

CASE_ERRORS = (InputError, SetupError, OSError)
"""These end one case as `inconclusive`, and the other cases go on."""


@dataclass(frozen=True)
class Finished:
    result: CaseResult
    log: str
    """What the engine printed, without secrets."""


def capture_of(case: Case, outcome: Answers | Failure) -> Capture:
    return Capture(
        case=naming.without_secrets(case),
        settings=settings_digest(case),
        engine=EngineIdentity(name=engine_name(case)),
        hardware=this_machine(),
        outcome=outcome,
    )


def unstarted_capture(case: Case, problem: Exception | str) -> Capture:
    """Return the capture of a case that could not be started."""
    message = (cache.full_disk() or describe(problem)) if isinstance(problem, OSError) else str(problem)
    naming.register_secrets(case)
    return capture_of(case, Failure(verdict="inconclusive", message=secrets.scrub(message)))


def result_of_unstarted(capture: Capture) -> CaseResult:
    from llm_parity.checks.verdict import unjudged
    from llm_parity.pipeline.concluding import result_of

    assert isinstance(capture.outcome, Failure)
    return result_of(capture, unjudged("set-up", capture.outcome), Evidence())


def not_started(case: Case, problem: Exception | str) -> Finished:
    return Finished(result_of_unstarted(unstarted_capture(case, problem)), "")
