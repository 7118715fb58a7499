"""From a capture to a result: measure, judge, and then explain a failure. No engine is needed."""

import contextlib
import time
from dataclasses import replace

from llm_parity.checkpoints.inspection.codes import CODES
from llm_parity.checks.limits import Limits
from llm_parity.checks.pooling.verdict import judge_pooling
from llm_parity.checks.stages import score_stages
from llm_parity.checks.verdict import Judgement, judge, unjudged
from llm_parity.errors import InputError, SetupError
from llm_parity.measure.captures import measure_capture
from llm_parity.measure.pooling import measure_pooling
from llm_parity.measure.references import References
from llm_parity.pipeline import calibration
from llm_parity.pipeline.explain import causes, evidence
from llm_parity.pipeline.explain.advice import with_advice
from llm_parity.pipeline.explain.known_bugs import with_known_bug
from llm_parity.pipeline.planning import naming
from llm_parity.records.capture import Answers, Capture, Failure
from llm_parity.records.case import CHECKS
from llm_parity.records.evidence import Evidence
from llm_parity.records.finding import Finding, by_importance, errors_in, first_of_each_code, info
from llm_parity.records.pooling import POOLING_CHECKS
from llm_parity.records.report import CaseResult
from llm_parity.records.symptoms import symptom_of, with_causes
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.reference import Reference
from llm_parity.system import secrets
from llm_parity.system.progress import Say

_WRAPPED = (
    "The server's answers are those to each prompt put into the chat template, so they say nothing of the prompts "
    "themselves. Serve the model with a completions route that takes the prompt as it is."
)


def conclude(capture: Capture, files: CaseFiles, references: References, limits: Limits, say: Say) -> CaseResult:
    started, shown = time.monotonic(), Evidence()
    if isinstance(capture.outcome, Failure):
        failure = _whose_failure(capture, capture.outcome, files, references.fp32)
        judged = unjudged("engine", failure, [*files.findings], _most_positions(capture), _checks(files))
    else:
        try:
            judging = _judged if files.sources.original.task == "generate" else _judged_pooling
            judged, shown = judging(capture, capture.outcome, files, references, limits, say)
            shown = shown.but(
                limits={name: limit for name, limit in limits.by_metric.items() if name in judged.metrics}
            )
            notes = [info("engine", "engine-note", note) for note in capture.outcome.notes]
            judged = replace(judged, findings=[*judged.findings, *notes])
        except (SetupError, InputError) as error:
            judged = without_reference(capture, files, str(error))
    result = result_of(capture.but(seconds=capture.seconds + time.monotonic() - started), judged, shown)
    return with_known_bug(with_advice(result, files), str(files.sources.original.config.get("model_type")))


def without_reference(capture: Capture, files: CaseFiles, problem: str) -> Judgement:
    failure = Failure(verdict="diverged" if _is_broken(files) else "inconclusive", message=problem)
    return unjudged("reference", failure, [*files.findings], _most_positions(capture), _checks(files))


def _is_broken(files: CaseFiles) -> bool:
    """Return whether it is not the model that was meant, whatever the engine and the reference make of it."""
    return any(CODES[finding.code].unloadable for finding in errors_in(files.findings))


def _checks(files: CaseFiles) -> tuple[str, ...]:
    return CHECKS if files.sources.original.task == "generate" else POOLING_CHECKS


def _most_positions(capture: Capture) -> int:
    return sum(request.max_tokens for request in capture.workload.requests) if capture.workload else 0


def _judged(
    capture: Capture, answers: Answers, files: CaseFiles, references: References, limits: Limits, say: Say
) -> tuple[Judgement, Evidence]:
    measured = measure_capture(capture, answers, files, references, say)
    judged = judge(capture, answers, measured, files.tokenizer, limits)
    shown = evidence.gather(measured, files.tokenizer, limits) if answers.plan.explain else Evidence()
    if judged.verdict in ("diverged", "gibberish"):
        with contextlib.suppress(SetupError, InputError):  # The verdict stands without its explanation.
            if judged.checks["tokens"] == "failed" and causes.wraps_prompts(files, measured, references.fp32, limits):
                failure = Failure(verdict="inconclusive", message=_WRAPPED)
                return unjudged(
                    "engine", failure, [*files.findings], _most_positions(capture), _checks(files)
                ), Evidence()
            if answers.plan.explain:
                likely = causes.likely_causes(
                    capture.case, answers, files, measured, judged.results, references, limits
                )
                judged = _with_causes(judged, likely)
                failing = causes.failing_requests(judged.results)
                shown = shown.but(parting=evidence.parting(measured, files.tokenizer, references.fp32, limits, failing))
    return judged, shown


def _judged_pooling(
    capture: Capture, answers: Answers, files: CaseFiles, references: References, limits: Limits, say: Say
) -> tuple[Judgement, Evidence]:
    say("Replaying on the reference")
    measured = measure_pooling(capture, answers, references.fp32)
    blocks = evidence.block_summaries(score_stages(measured.numbers.blocks, limits), files.sources.original.layout)
    shown = Evidence(blocks=blocks, block_limit=limits.block if blocks else None)
    return judge_pooling(capture, answers, measured, files, limits), shown


def _with_causes(judged: Judgement, likely: list[causes.Cause]) -> Judgement:
    """Add the likely causes. A check that found the same cause has measured more of it, and so keeps its words."""
    known = {finding.code for finding in judged.findings}
    findings = first_of_each_code(cause.finding for cause in likely if cause.finding.code not in known)
    symptoms = [symptom_of(cause.finding, cause.explains) for cause in likely if cause.explains]
    return replace(judged, findings=[*findings, *judged.findings], symptoms=with_causes(judged.symptoms, symptoms))


def _whose_failure(capture: Capture, failure: Failure, files: CaseFiles, reference: Reference) -> Failure:
    requests = capture.workload.requests if capture.workload else ()
    largest = max((token for request in requests for token in request.token_ids), default=0)
    if failure.verdict == "crashed" and not files.engine_model.gguf and largest >= files.engine_model.vocab_size:
        message = f"The engine's vocabulary has no token {largest}. {failure.message}"
        return failure.but(verdict="diverged", message=message)
    if failure.verdict == "load-failed" and not _is_broken(files) and requests:
        # It is the engine's fault only if the reference can run this checkpoint.
        try:
            reference.continuation(
                [0], min(capture.workload.adapters, default=None) if capture.workload else None, 1, 1e9
            )
        except (SetupError, InputError) as error:
            message = f"Neither side loads this checkpoint. {error} {failure.message}"
            return failure.but(verdict="inconclusive", message=message)
    return failure


def result_of(capture: Capture, judged: Judgement, shown: Evidence) -> CaseResult:
    case, notes = capture.case, [calibration.note_on(capture.calibration)] if capture.calibration else []
    notes += [info("set-up", "prompts-read", note) for note in case.prompt_notes]
    findings = by_importance(dict.fromkeys([*judged.findings, *notes]))
    return CaseResult(
        id=naming.case_id(case),
        model=naming.model_name(case),
        format=case.format,
        dtype=case.dtype or "auto",
        scenario=case.scenario,
        engine=capture.engine,
        hardware=capture.hardware,
        verdict=judged.verdict,
        first_fault=judged.first_fault,
        findings=tuple(_scrubbed(finding) for finding in findings),
        symptoms=tuple(dict.fromkeys(s.but(message=secrets.scrub(s.message)) for s in judged.symptoms)),
        checks=judged.checks,
        coverage=judged.coverage,
        metrics=judged.metrics,
        seconds=round(capture.seconds, 1),
        eager_only=capture.eager_only,
        stand_in_for=case.stand_in_for,
        command=naming.command_for(case),
        checkpoints=capture.checkpoints,
        settings=capture.settings,
        case=case,
        workload=capture.workload,
        evidence=shown,
    )


def _scrubbed(finding: Finding) -> Finding:
    reason = finding.reason and secrets.scrub(finding.reason)
    return finding.but(message=secrets.scrub(finding.message), reason=reason)
