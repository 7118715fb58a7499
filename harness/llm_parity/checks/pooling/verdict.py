"""From the measurements of a model that does not generate to a verdict."""

from collections.abc import Iterator

from llm_parity.checkpoints.layout import Layout
from llm_parity.checks import verdict as rules
from llm_parity.checks.applying import checkpoint_result
from llm_parity.checks.limits import Limits
from llm_parity.checks.pooling.outputs import check_pooling
from llm_parity.checks.pooling.tokens import check_pooled_tokens
from llm_parity.checks.result import CheckResult, not_run
from llm_parity.checks.stages import check_stages
from llm_parity.checks.weights import check_weights
from llm_parity.engines.protocol import Traits
from llm_parity.engines.registry import config_of, unchecked_traits_of
from llm_parity.measure.pooling import PoolingMeasurements
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.case import AVAILABLE
from llm_parity.records.coverage import Coverage, Gap, Plan, level_of
from llm_parity.records.finding import FAILURES, info, listing
from llm_parity.records.pooling import POOLING, POOLING_CHECKS
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles

_PATHS = {"mixed lengths": "mixed lengths in a batch", "alone": "texts alone", "too long": "truncation"}


def judge_pooling(
    capture: Capture, answers: Answers, measured: PoolingMeasurements, files: CaseFiles, limits: Limits
) -> rules.Judgement:
    plan, numbers, model, workload = answers.plan, measured.numbers, files.sources.original, capture.workload
    layout, traits = model.layout, unchecked_traits_of(capture.case)
    assert layout is not None and workload is not None
    gaps = [*answers.gaps, *numbers.gaps, *_shortfalls(plan, measured, layout)]
    if unmodelled := config_of(capture.case).unmodelled_arithmetic(files.engine_model, None):
        gaps.append(Gap(check=POOLING, reason=f"the harness has no noise floor for {unmodelled}"))
    results = [
        check_pooled_tokens(measured, files.tokenizer),
        _scenario(capture, len(measured.texts)),
        check_stages("layers", numbers.blocks, limits)
        if numbers.blocks
        else not_run("layers", plan.why_no_layers or "no rows were recorded"),
        _weights(plan, measured, files, limits),
        not_run(POOLING, gaps[-1].reason)
        if unmodelled or not _has_floor(measured)
        else check_pooling(measured, workload, model.task, traits.is_server, limits),
    ]
    results = [rules.short_of(result, gaps) for result in results]
    required = _required(capture, plan)
    results.insert(0, checkpoint_result(list(files.findings), rules.state_of(results, required)))
    verdict = rules.VERDICTS[rules.state_of(results, required)]
    findings = [finding for result in results for finding in result.findings]
    symptoms = [rules.located(symptom, layout) for result in results for symptom in result.symptoms]
    if verdict == "inconclusive":
        findings += rules.why_inconclusive(rules.unmet(results, required), gaps)
    if verdict in FAILURES:
        findings += rules.failing_parts(symptoms, workload)
    modules = {symptom.module for symptom in symptoms if symptom.module}
    order = [*layout.stages, *sorted(modules - {POOLING}), POOLING]
    level = level_of([result.check for result in results if result.state != "not-run"], _has_unpaired(plan, layout))
    coverage = Coverage(
        level=level,
        positions_asked=len(workload.pooling),
        positions_compared=len(measured.texts),
        longest_sequence=max(len(text.free[0].token_ids) for text in measured.texts),
        paths=tuple(_PATHS[part] for part in workload.parts if part in _PATHS),
        not_covered=tuple(_not_covered(workload, traits, plan)),
    )
    first_fault = next((module for module in order if module in modules), None)
    return rules.Judgement(verdict, findings, results, coverage, first_fault, symptoms, POOLING_CHECKS)


def _has_floor(measured: PoolingMeasurements) -> bool:
    return all(run.output.isfinite().all() for text in measured.texts for run in text.free)


def _has_unpaired(plan: Plan, layout: Layout) -> bool:
    blocks = {name for name, kind in layout.stages.items() if kind in ("attention", "mlp")}
    return not blocks <= {tap.module for tap in plan.taps}


def _scenario(capture: Capture, count: int) -> CheckResult:
    if capture.case.scenario == "compiled" and not capture.engine.compiled:
        return not_run("scenario", "the engine's config has compilation off")
    return CheckResult("scenario", [info("scenario", "path-taken", f"{capture.case.scenario}: {count} texts.")])


def _unprobed(measured: PoolingMeasurements, layout: Layout) -> list[str]:
    probed = {name for weight in measured.numbers.weights for name in weight.covers}
    return [name for name in layout.expected if name not in probed]


def _weights(plan: Plan, measured: PoolingMeasurements, files: CaseFiles, limits: Limits) -> CheckResult:
    numbers, model = measured.numbers, files.engine_model
    if not numbers.weights or model.layout is None:
        return not_run("weights", plan.why_no_weights or "the weights were not probed")
    missing = [name for name in model.expected if name not in model.tensors]
    return check_weights(numbers.weights, missing, _unprobed(measured, model.layout), limits, bool(numbers.blocks))


def _shortfalls(plan: Plan, measured: PoolingMeasurements, layout: Layout) -> Iterator[Gap]:
    numbers = measured.numbers
    if numbers.trace_problem:
        yield Gap(check="layers", reason=numbers.trace_problem)
    if numbers.unreplayed:
        yield Gap(check="layers", reason=f"the rows of requests {listing(numbers.unreplayed)} hold other tokens")
    if numbers.unreached_taps:
        yield Gap(
            check="layers", reason=f"the reference has no rows like those of {listing(numbers.unreached_taps, 2)}"
        )
    if plan.weights and (
        absent := [name for name in _unprobed(measured, layout) if name not in (plan.unaudited or ())]
    ):
        yield Gap(check="weights", reason=f"the engine did not show {listing(absent, 2)}")
    if not _has_floor(measured):
        yield Gap(check=POOLING, reason="the reference is not finite", way_out="Use --dtype bfloat16 or float32.")


def _required(capture: Capture, plan: Plan) -> set[str]:
    """A check that is for another kind of model is never required."""
    planned = {"text": plan.probes, "layers": plan.has_layers, "weights": plan.weights}
    required = {name for name in POOLING_CHECKS if planned.get(name, True)}
    asked = set(capture.case.require if plan.explain else ())
    if AVAILABLE in asked:
        asked.add("text")
    return required | {name for name in POOLING_CHECKS if asked & {name, "all"}}


def _not_covered(workload: Workload, traits: Traits, plan: Plan) -> Iterator[str]:
    if "long" not in workload.parts:
        yield "A text at the length limit. Use --scenario standard."
    elif "too long" not in workload.parts:
        yield f"Texts of more than {workload.longest:,} tokens. Give one with --prompts."
    if not traits.is_server:
        yield "The HTTP server around the engine. Give its command with --launch, or its URL with --engine."
    if traits.scheduler and not workload.compiled:
        yield "Compiled mode. Use --scenario compiled."
    if not plan.has_layers:
        yield "Each block by itself. Check the model on --engine vllm, in eager mode."
