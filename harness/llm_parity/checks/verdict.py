"""The third step: from measurements to a verdict. It needs neither the engine nor the reference's weights."""

import math
from dataclasses import dataclass, field, replace

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.layout import Layout
from llm_parity.checks.api.judging import ApiJudgement, judge_api
from llm_parity.checks.applying import apply_checks, checkpoint_result, exchanges_of, ran_past_turn, untried_risks
from llm_parity.checks.coverage import with_reach
from llm_parity.checks.files import check_files
from llm_parity.checks.images import check_images
from llm_parity.checks.limits import Limits
from llm_parity.checks.result import CheckResult, not_run
from llm_parity.checks.shortfalls import shortfalls
from llm_parity.measure.captures import Measured
from llm_parity.records.capture import Answers, Capture, Failure
from llm_parity.records.case import API_CHECK, AVAILABLE, CHECKS, INSIDE_CHECKS
from llm_parity.records.coverage import Coverage, Gap, level_of
from llm_parity.records.finding import (
    FAILURES,
    CheckState,
    Finding,
    Verdict,
    did_not_run,
    error,
    errors_in,
    info,
    listing,
    warning,
)
from llm_parity.records.images import IMAGES, PROCESSOR
from llm_parity.records.symptoms import NOT_COMPARED, OUTPUT_CHECKS, Symptom, in_requests, symptom_of
from llm_parity.records.workload import Workload
from llm_parity.reference.tokenizer import ReferenceTokenizer

VERDICTS: dict[CheckState, Verdict] = {"passed": "pass", "failed": "diverged", "not-run": "inconclusive"}
_NOT_RUN: CheckState = "not-run"
_ABOUT_A_TENSOR = {"tensor-missing", "tensor-shape", "tensor-not-finite", "conversion-tensor"}
_ABOUT_A_TENSOR |= {"quantisation-mismatch", "quantisation-state"}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    findings: list[Finding]
    results: list[CheckResult] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    first_fault: str | None = None
    symptoms: list[Symptom] = field(default_factory=list)
    applicable: tuple[str, ...] = CHECKS

    @property
    def checks(self) -> dict[str, CheckState]:
        states = {result.check: result.state for result in self.results}
        return dict.fromkeys(self.applicable, _NOT_RUN) | states

    @property
    def metrics(self) -> dict[str, float]:
        every = {name: value for result in self.results for name, value in result.metrics.items()}
        return {name: float(f"{value:.4g}") for name, value in every.items() if math.isfinite(value)}


def judge(
    capture: Capture, answers: Answers, measured: Measured, tokenizer: ReferenceTokenizer, limits: Limits
) -> Judgement:
    exchanges = exchanges_of(answers, measured, tokenizer)
    results, gaps = apply_checks(capture, answers, measured, exchanges, tokenizer, limits)
    file_findings, file_gaps = check_files(measured, answers.plan, capture.case.dtype)
    gaps = [*answers.gaps, *measured.numbers.gaps, *file_gaps, *shortfalls(answers.plan, measured), *gaps]
    gaps += untried_risks(file_findings, results)
    asked = sum(exchange.positions_asked for exchange in exchanges)
    compared = len(measured.numbers.positions)
    if compared < asked:  # Whatever the cause, and also one that nothing above knows of.
        gaps.append(Gap(check="tokens", reason=f"only {compared} of {asked} positions could be compared"))
    required = _planned_checks(answers) | _required_checks(capture, answers, measured)
    if api := _api(capture, answers, measured, results, tokenizer, required):
        results.append(api.result)
        gaps += api.gaps
        required |= {API_CHECK} if api.gaps else set()
    if measured.images:
        of_images, image_gaps = check_images(measured.images, answers.plan, tokenizer, limits)
        results, gaps, required = [of_images, *results], [*gaps, *image_gaps], required | {IMAGES}
    elif IMAGES in required:
        results.append(not_run(IMAGES, "no prompt had an image"))
    results = [short_of(result, gaps) for result in results]
    is_untried = any(gap.check == "checkpoint" for gap in gaps)
    state = state_of(results, required)
    state = "not-run" if is_untried and state == "passed" else state
    files = checkpoint_result(file_findings, state, ran_past_turn(exchanges, tokenizer))
    results.insert(0, short_of(files, gaps))
    verdict = VERDICTS[state_of(results, required)]
    if any(result.check == "gibberish" and result.state == "failed" for result in results):
        verdict = "gibberish"
    findings = [finding for result in results for finding in result.findings]
    if verdict == "inconclusive":
        findings += why_inconclusive(unmet(results, required), gaps)
    ran = [result.check for result in results if result.state != "not-run"]
    level = level_of(ran, has_unpaired_blocks=answers.plan.from_cache or bool(measured.numbers.unpaired_blocks))
    order = [block.name for block in measured.images.blocks] if measured.images else []
    order += [tap.module for tap in answers.plan.taps if tap.part == "output"]
    coverage = Coverage(level=level, positions_asked=asked, positions_compared=compared)
    coverage = with_reach(coverage, capture, answers, measured, tokenizer.has_chat_template)
    if api:
        coverage = coverage.but(
            paths=(*coverage.paths, *api.paths), not_covered=(*coverage.not_covered, *api.not_covered)
        )
    symptoms = [located(symptom, measured.layout) for result in results for symptom in result.symptoms]
    if verdict in FAILURES:
        short = {*unmet(results, required), *(gap.check for gap in gaps if gap.check in required)}
        findings += failing_parts(symptoms, measured.workload)
        symptoms += _not_compared(short, symptoms, measured)
    first_fault = _first_faulty_module(findings, measured.layout, order)
    return Judgement(verdict, findings, results, coverage, first_fault, symptoms)


def _api(
    capture: Capture,
    answers: Answers,
    measured: Measured,
    results: list[CheckResult],
    tokenizer: ReferenceTokenizer,
    required: set[str],
) -> ApiJudgement | None:
    if answers.api is None and API_CHECK not in required:
        return None
    has_wrong_logits = any(result.check == "logits" and result.state == "failed" for result in results)
    samplers = {} if has_wrong_logits else measured.samplers
    return judge_api(measured.workload.api, answers.api, samplers, tokenizer, capture.case.scenario)


def failing_parts(symptoms: list[Symptom], workload: Workload) -> list[Finding]:
    failing = {request for symptom in symptoms for request in symptom.requests}
    parts = workload.parts_of(failing)
    if not parts:
        return []
    if parts == workload.parts:
        return [info("scenario", "workload-part", "The fault shows in every part of the workload.")]
    named = listing((f"'{part}'" for part in parts), len(parts))
    text = f"The fault shows in the workload's part{'s' * (len(parts) > 1)} {named}"
    return [info("scenario", "workload-part", f"{text}: requests {listing(sorted(failing), 8)}.")]


def located(symptom: Symptom, layout: Layout | None) -> Symptom:
    if not symptom.where or not (symptom.check in ("layers", "weights") or symptom.code in _ABOUT_A_TENSOR):
        return symptom
    place = symptom.where.removeprefix(adapter_keys.PREFIX)
    return symptom.but(module=layout.block_of(place) if layout else place.removesuffix(".weight"))


def _not_compared(checks: set[str], symptoms: list[Symptom], measured: Measured) -> list[Symptom]:
    """Return a symptom for each gap.

    A failure that is excused must not take a gap along, unless the gap is what that failure leaves.
    """
    codes = {symptom.code for symptom in symptoms}
    follow = {"stopped-early": ("tokens",), "block-skipped": ("layers",), "not-finite": (*OUTPUT_CHECKS, "layers")}
    checks = checks - {check for code in codes & follow.keys() for check in follow[code]}
    lacking = measured.numbers.unreplayed
    return [in_requests(check, NOT_COMPARED, lacking if check.startswith("layer") else ()) for check in sorted(checks)]


def unjudged(
    step: str,
    failure: Failure,
    inspection: list[Finding] | None = None,
    asked: int = 0,
    checks: tuple[str, ...] = CHECKS,
) -> Judgement:
    """Return the result of a case in which nothing was compared. `step` is the one that failed."""
    results = [] if inspection is None else [checkpoint_result(inspection, "failed")]
    skipped = [did_not_run(name, f"the {step} failed") for name in checks[len(results) :]]
    cause = error(step, failure.verdict, failure.message).but(ending=failure.ending)
    if failure.verdict in ("inconclusive", "unsupported") and step != "reference":
        cause = cause.but(is_cause=True)  # A mere risk in the files is then not what stopped the case.
    # With nothing compared, a mere risk in the files was not borne out.
    defects = [finding for finding in errors_in(inspection or ()) if finding.is_cause]
    symptoms = list(map(symptom_of, (cause, *defects)))
    findings = [cause, *(inspection or ()), *skipped]
    return Judgement(
        failure.verdict, findings, results, Coverage(positions_asked=asked), symptoms=symptoms, applicable=checks
    )


def unmet(results: list[CheckResult], required: set[str]) -> list[str]:
    return [result.check for result in results if result.check in required and result.state == "not-run"]


def state_of(results: list[CheckResult], required: set[str]) -> CheckState:
    if any(result.state == "failed" for result in results):
        return "failed"
    return "not-run" if unmet(results, required) else "passed"


def short_of(result: CheckResult, gaps: list[Gap]) -> CheckResult:
    """Mark a check that compared less than it set out to as not run, unless that was enough to fail."""
    gap = next((gap for gap in gaps if gap.check == result.check), None)
    if gap is None or result.state == "failed":
        return result
    findings = [finding for finding in result.findings if finding.reason is None]
    return replace(result, findings=[*findings, did_not_run(result.check, gap.reason)], ran=False)


def _planned_checks(answers: Answers) -> set[str]:
    plan, reply = answers.plan, answers.text_reply
    planned = {
        "checkpoint": True,
        "text": plan.text and (plan.probes or reply is None or reply.texts is not None),
        "scenario": plan.path,
        "tokens": True,
        "logits": plan.level != "text",
        "layer-logits": plan.has_layers and plan.explain and plan.lens,
        "layers": plan.has_layers,
        "weights": plan.weights and plan.probes,
        "gibberish": True,
    }
    return {name for name, is_planned in planned.items() if is_planned}


def _required_checks(capture: Capture, answers: Answers, measured: Measured) -> set[str]:
    """Return the checks that the user requires. A search is not held to those that it leaves out."""
    if not answers.plan.explain:
        return set()
    required = set(capture.case.require)
    if required & {"all", AVAILABLE}:
        # Under the compiler, `layers` is in the plan where the model's cache can be read.
        left_out = {"layers", "layer-logits"} if capture.engine.compiled else set()
        left_out |= set() if "all" in required else set(INSIDE_CHECKS) - set(measured.traits.inside_checks)
        required |= set(CHECKS) - left_out | ({API_CHECK} if answers.api else set())
    return required


def why_inconclusive(unmet: list[str], gaps: list[Gap]) -> list[Finding]:
    firsts = {name: next((gap for gap in gaps if gap.check == name), None) for name in unmet}
    texts = dict.fromkeys(
        f"Not all was compared, since {gap.reason}. {gap.way_out}".strip() for gap in firsts.values() if gap
    )
    if texts:
        return [error("coverage", "not-compared", text) for text in texts]
    return [warning(name, "required", f"The check {name} is required, and did not run.") for name in unmet]


def _first_faulty_module(findings: list[Finding], layout: Layout | None, order: list[str]) -> str | None:
    """Return the first in the order that the data passes through them."""
    places = [
        finding.where.removeprefix(adapter_keys.PREFIX)
        for finding in errors_in(findings)
        if finding.where and (finding.check in ("layers", "weights", IMAGES) or finding.code in _ABOUT_A_TENSOR)
    ]
    if PROCESSOR in places:
        return PROCESSOR
    if layout is None:
        return next((place.removesuffix(".weight") for place in places), None)
    return next(iter(layout.in_order(map(layout.block_of, places), order)), None)
