"""Runs one case: prepare, record, and conclude (measure, judge, explain). Every command is built from these steps.

What needs torch is imported within the steps, so that the engine starts meanwhile.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.engines.protocol import EngineFailure, LoadedEngine
from llm_parity.engines.registry import in_eager_mode, traits_of
from llm_parity.errors import SetupError
from llm_parity.pipeline.explain.across_modes import calls_for_eager_run, with_eager_run, with_untapped_run
from llm_parity.pipeline.outcomes import CASE_ERRORS, Finished, capture_of, not_started
from llm_parity.pipeline.planning import naming, preflight
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.planning.trust import remember_as_own
from llm_parity.pipeline.session import Session
from llm_parity.records import capture_folder
from llm_parity.records.capture import Answers, Capture, Failure
from llm_parity.records.case import Case
from llm_parity.records.coverage import Kernel
from llm_parity.records.report import CaseResult
from llm_parity.system import cache, hardware, secrets

if TYPE_CHECKING:
    from llm_parity.measure.references import References
    from llm_parity.pipeline.planning.prepare import PreparedCase

_LOG_LIMIT = 4 * 2**20
_EVERY_CHECK, _NUMBERS_ONLY = Scope(), Scope(text=False, api=False, path=False)
_UNTAPPED = Scope(text=False, layers=False, weights=False, api=False, path=False, explain=False)


def run_case(session: Session, case: Case, scope: Scope = _EVERY_CHECK, fresh: bool = False) -> Finished:
    """Run a case to its verdict. Bad input gives `inconclusive` and raises nothing, so that other cases go on."""
    started = time.monotonic()
    try:
        session.engines.warm_up(case)
        prepared = prepare_case(session, case)
    except CASE_ERRORS as error:
        return not_started(case, error)
    finished = run_prepared(session, prepared, scope, fresh)
    return Finished(finished.result.but(seconds=round(time.monotonic() - started, 1)), finished.log)


def run_prepared(
    session: Session, prepared: PreparedCase, scope: Scope = _EVERY_CHECK, fresh: bool = False
) -> Finished:
    """Record a prepared case, and conclude it."""
    try:
        with cache.scratch() as folder:
            with ThreadPoolExecutor(1) as meanwhile:
                if not hardware.gpus():  # On a GPU, the reference gets what room the engine leaves.
                    meanwhile.submit(_preload_references, session, prepared)
                capture = record_case(session, prepared, folder, scope, fresh)
            result = conclude_case(session, prepared, capture)
    except CASE_ERRORS as error:
        return not_started(prepared.case, error)
    if scope.explain and scope.path and calls_for_eager_run(result):
        session.say("Running it again in eager mode")
        eager = in_eager_mode(prepared.case.but(workload=capture.workload, require=()))
        result = with_eager_run(result, run_case(session, eager, _NUMBERS_ONLY).result)
    elif (
        result.verdict == "pass" and result.checks["layers"] == "passed" and traits_of(prepared.case).taps_split_kernels
    ):
        session.say("Running it again without taps")
        untapped = replace(prepared, case=prepared.case.but(require=()), workload=capture.workload or prepared.workload)
        result = with_untapped_run(
            result, run_prepared(session, replace(untapped, conversation=None), _UNTAPPED).result
        )
    elif scope.explain and prepared.config.ranks > 1 and not result.engine.compiled and result.evidence.error_map:
        result = _with_faulty_rank(session, prepared, result, capture)
    return Finished(result, capture.log)


def prepare_case(session: Session, case: Case, needs_reference: bool = True) -> PreparedCase:
    """Check the machine, get the files, and build the workload. No model is loaded."""
    naming.register_secrets(case)
    remember_as_own(case)
    session.engines.require_ready(case)
    preflight.require_disk([case])
    from llm_parity.pipeline.planning.prepare import prepare
    from llm_parity.reference.device import require_device

    if needs_reference and case.reference_device:
        require_device(case.reference_device)
    return prepare(case, session.say)


def record_case(
    session: Session,
    prepared: PreparedCase,
    folder: Path,
    scope: Scope = _EVERY_CHECK,
    fresh: bool = False,
) -> Capture:
    """Run the workload on the engine, and keep what it did in `folder`. A failure of the engine is a capture too."""
    from llm_parity.pipeline.planning.prepare import fitted_to
    from llm_parity.pipeline.record import recording
    from llm_parity.pipeline.record.pooling import record_pooling
    from llm_parity.pipeline.record.turns import with_later_turns

    started, engine, say = time.monotonic(), session.engines.get(prepared.case), session.say
    outcome: Answers | Failure
    try:
        loaded = load_engine(session, prepared, fresh)
        prepared = with_later_turns(fitted_to(loaded, prepared, say), loaded.runner)
        record = record_pooling if prepared.workload.pooling else recording.record
        outcome = record(prepared, loaded, engine.traits, scope, folder, say)
        if _has_nan(outcome):  # It stays in the KV cache, and would be blamed on the next case.
            session.engines.distrust_loaded_model()
    except (EngineFailure, *CASE_ERRORS) as error:
        outcome = recording.failure_of(error)
    log = engine.log.read_bytes()[-2 * _LOG_LIMIT :].decode(errors="replace")
    return capture_of(prepared.case, outcome).but(
        engine=engine.identity(),
        eager_only=engine.traits.scheduler and not engine.identity().compiled,
        calibration=session.calibration,
        checkpoints=prepared.files.provenance(),
        workload=prepared.workload,
        seconds=time.monotonic() - started,
        log=secrets.scrub_engine_output(log)[-_LOG_LIMIT:],
        files=capture_folder.seals_in(folder),
        folder=folder,
    )


def conclude_case(session: Session, prepared: PreparedCase, capture: Capture) -> CaseResult:
    """Measure the capture against the references, judge it, and explain a failure."""
    from llm_parity.pipeline.concluding import conclude

    references = references_of(session, prepared, capture.kernels)
    return conclude(capture, prepared.files, references, session.limits, session.say)


def load_engine(session: Session, prepared: PreparedCase, fresh: bool = False) -> LoadedEngine:
    return session.engines.load(prepared.case, prepared.deployment, fresh)


def references_of(session: Session, prepared: PreparedCase, kernels: tuple[Kernel, ...] | None = None) -> References:
    gpus = session.engines.gpus
    return session.references.get(prepared.case, prepared.files, kernels, engine_on_gpu=bool(gpus), gpus=gpus)


def _preload_references(session: Session, prepared: PreparedCase) -> None:
    """Build the references while the engine loads on one core. A failure here comes again where it is reported."""
    importlib.import_module("llm_parity.pipeline.concluding")
    if prepared.deployment.has_own_kernels:
        return  # They copy the kernels, which the engine has yet to choose.
    references = references_of(session, prepared)
    if prepared.workload.pooling:
        importlib.import_module("sentence_transformers")
    for reference in filter(None, (references.fp32, references.unquantised)):
        for request in prepared.workload.requests:
            reference.variant(request.adapter)


def _has_nan(answers: Answers) -> bool:
    return any(math.isnan(value) for output in answers.completions for step in output.top for value in step.values())


def _with_faulty_rank(session: Session, prepared: PreparedCase, result: CaseResult, capture: Capture) -> CaseResult:
    """Name the rank at fault. A block's output is summed over the ranks, so that takes a run with taps inside it."""
    from llm_parity.pipeline.explain.within_block import narrow

    if result.first_fault:
        with contextlib.suppress(EngineFailure, SetupError):  # The verdict stands without it.
            reference = references_of(session, prepared, capture.kernels).fp32
            engine, tokenizer = load_engine(session, prepared), prepared.files.tokenizer
            parts = narrow(engine, reference, prepared.workload, tokenizer, result.first_fault, session.limits)
            return result.but(findings=(*result.findings, *parts))
    return result
