"""Applies every check to what was measured."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from llm_parity.checkpoints.inspection.codes import CODES
from llm_parity.checks.adapters import check_adapters
from llm_parity.checks.cached_layers import check_cached_layers
from llm_parity.checks.completions import Exchange
from llm_parity.checks.gibberish import check_gibberish
from llm_parity.checks.layer_logits import check_layer_logits
from llm_parity.checks.layers import check_layers
from llm_parity.checks.limits import GROSS_KL, LEAST_FOR_RUIN, RUINOUS_KL, Limits, is_within
from llm_parity.checks.logits import check_gross_divergence, check_logits, is_wrong_throughout
from llm_parity.checks.result import CheckResult, not_run
from llm_parity.checks.scenario import Run, check_scenario
from llm_parity.checks.shortfalls import left_to_replay
from llm_parity.checks.text import Tokenizer, check_text
from llm_parity.checks.tokens import check_tokens
from llm_parity.checks.weights import check_weights
from llm_parity.measure.captures import Measured
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.case import Case
from llm_parity.records.coverage import NOT_ASKED, OTHER_EXPERTS, Gap, Plan
from llm_parity.records.finding import CheckState, Finding, errors_in, first_of_each_code, warning
from llm_parity.records.measurements import Measurements
from llm_parity.records.symptoms import symptom_of

_EXPLAINED_BY_EXPERTS = {
    "token-differs",
    "token-outside-nucleus",
    "logprob-error",
    "kl-divergence",
    "prompt-logprob-error",
}


def exchanges_of(answers: Answers, measured: Measured, tokenizer: Tokenizer) -> list[Exchange]:
    pairs = enumerate(zip(measured.workload.requests, measured.completions, strict=True))
    return [Exchange(at, request, completion, tokenizer, answers.habits) for at, (request, completion) in pairs]


def run_of(capture: Capture, answers: Answers, measured: Measured) -> Run:
    compiled = capture.engine.compiled
    return Run(measured.workload, measured.completions, measured.steps, measured.numbers, compiled, answers.reload)


def apply_checks(
    capture: Capture, answers: Answers, measured: Measured, every: list[Exchange], tokenizer: Tokenizer, limits: Limits
) -> tuple[list[CheckResult], list[Gap]]:
    """Apply all checks but `checkpoint`. The gaps are those that only judging shows."""
    numbers, plan = measured.numbers, answers.plan
    exchanges = [exchange for exchange in every if exchange.number not in measured.requests_without_token_ids]
    (tokens, logits), gaps = _outputs(measured, tokenizer, limits)
    logits = _joined(logits, check_adapters(numbers, measured.workload, limits, measured.engine_config.lora_flags))
    if measured.rounds_activations:
        ruin, too_noisy = _ruinous_rounding(measured, plan)
    else:
        ruin, too_noisy = _ruinous_dtype(numbers, plan, capture.case.dtype)
    results = [
        _text(answers, exchanges, tokenizer),
        check_scenario(capture.case.scenario, run_of(capture, answers, measured)),
        tokens,
        _with(_joined(logits, CheckResult("logits", ruin)), exchanges, Exchange.logprob_findings),
        *_layers(plan, numbers, limits),
        _weights(plan, measured, limits),
        check_gibberish(numbers, capture.case.dtype),
    ]
    return results, [*gaps, *too_noisy, *_unanswered_texts(capture.case, answers)]


def ran_past_turn(exchanges: list[Exchange], tokenizer: Tokenizer) -> bool:
    """Return whether a request that was to stop by itself went on after the token that ends a turn."""
    return any(
        exchange.request.task.stop_at_eos and tokenizer.turn_end in exchange.completion.token_ids[:-1]
        for exchange in exchanges
    )


def checkpoint_result(findings: list[Finding], engine: CheckState, past_turn: bool = False) -> CheckResult:
    """Weigh the findings on the files.

    A risk is an error only where the run bore it out. One that no run tries is decisive, and always an error.
    """

    def weighed(finding: Finding) -> Finding:
        if finding.code == "turn-end-not-a-stop" and past_turn:
            return finding.but(severity="error", is_cause=True)
        if finding.severity != "error" or engine == "failed" or CODES[finding.code].decisive:
            return finding
        cleared = " It did no harm on this engine." if engine == "passed" else ""
        return finding.but(severity="warning", message=finding.message + cleared, is_cause=False)

    weighed_findings = [weighed(finding) for finding in findings]
    return CheckResult("checkpoint", weighed_findings, symptoms=list(map(symptom_of, errors_in(weighed_findings))))


def untried_risks(findings: list[Finding], results: list[CheckResult]) -> list[Gap]:
    """Return a gap for adapter tensors that nothing tried.

    Rows of an embedding that no prompt has are tried by the audit of the weights alone.
    """
    audited = any(result.check == "weights" and result.state != "not-run" for result in results)
    if audited or not any(finding.code == "adapter-extra-changed" for finding in findings):
        return []
    reason = "the adapter has tensors that are not LoRA, and this engine does not show whether it took all of them"
    return [Gap(check="checkpoint", reason=reason, way_out="Merge it with `parity repair`, and check the copy.")]


def _joined(result: CheckResult, other: CheckResult) -> CheckResult:
    findings = [*result.findings, *other.findings]
    if errors_in(findings):
        findings = [finding for finding in findings if finding.reason is None]
    metrics, symptoms = result.metrics | other.metrics, [*result.symptoms, *other.symptoms]
    return replace(result, findings=findings, metrics=metrics, symptoms=symptoms)


def _with(
    result: CheckResult, exchanges: list[Exchange], check: Callable[[Exchange], Iterable[Finding]]
) -> CheckResult:
    numbered = [(finding, exchange.number) for exchange in exchanges for finding in check(exchange)]
    symptoms = [symptom_of(finding, [request]) for finding, request in numbered if finding.severity == "error"]
    findings = first_of_each_code(finding for finding, _ in numbered)
    return _joined(result, CheckResult(result.check, findings, symptoms=symptoms))


def _text(answers: Answers, exchanges: list[Exchange], tokenizer: Tokenizer) -> CheckResult:
    if answers.text_query is None or answers.text_reply is None:
        return _with(not_run("text", NOT_ASKED), exchanges, Exchange.length_findings)
    result = check_text(answers.text_query, answers.text_reply, tokenizer, answers.remedies)
    return _with(_with(result, exchanges, Exchange.length_findings), exchanges, Exchange.text_findings)


def _unanswered_texts(case: Case, answers: Answers) -> list[Gap]:
    query, reply = answers.text_query, answers.text_reply
    if query is None or reply is None:
        return []
    for asked, answered in ((query.texts, reply.texts), (query.chats, reply.chats)):
        if answered is not None and len(answered) != len(asked):
            return [Gap(check="text", reason=f"{len(answered)} of {len(asked)} texts were tokenised")]
    if query.chats and reply.chats is None and (case.scenario == "chat" or {"text", "all"} & {*case.require}):
        reason = "the server refuses chats, so its chat template was not compared"
        return [Gap(check="text", reason=reason, way_out="Give it a chat template, and open its chat route.")]
    return []


def _outputs(measured: Measured, tokenizer: Tokenizer, limits: Limits) -> tuple[list[CheckResult], list[Gap]]:
    """Apply the checks `tokens` and `logits`."""
    numbers = measured.numbers
    if measured.unmodelled:
        reason = f"the harness has no noise floor for {measured.unmodelled}"
        return [not_run("tokens", reason), check_gross_divergence(numbers, measured.unmodelled)], []
    results = [check_tokens(numbers, limits, lambda token: tokenizer.decode([token])), check_logits(numbers, limits)]
    codes = {finding.code for result in results for finding in result.findings}
    if not (numbers.free_routing and codes & _EXPLAINED_BY_EXPERTS) or is_wrong_throughout(numbers, limits):
        return results, []
    results = [
        replace(
            result,
            findings=[finding for finding in result.findings if finding.code not in _EXPLAINED_BY_EXPERTS],
            symptoms=[symptom for symptom in result.symptoms if symptom.code not in _EXPLAINED_BY_EXPERTS],
        )
        for result in results
    ]
    return results, _for_outputs(OTHER_EXPERTS, "Use --dtype float32, where ties are rare.")


def _for_outputs(reason: str, way_out: str) -> list[Gap]:
    return [Gap(check=check, reason=reason, way_out=way_out) for check in ("tokens", "logits")]


def _kl_floor(numbers: Measurements) -> float:
    """Return KL's mean noise floor without the worst eighth of the positions: rounding ruins a few in any model."""
    floors = sorted(position.kl_floor for position in numbers.positions if position.same_dtype_finite)
    return fmean(floors[: len(floors) - len(floors) // 8] or [0])


def _ruinous_rounding(measured: Measured, plan: Plan) -> tuple[list[Finding], list[Gap]]:
    if measured.unmodelled:  # The floor is then not the engine's, and nothing is judged by it.
        return [], []
    floor, findings = _kl_floor(measured.numbers), []
    if not is_within(floor, GROSS_KL) and len(measured.numbers.positions) >= LEAST_FOR_RUIN:
        text = (
            f"Quantising its activations ruins this model: rounded as the checkpoint says, transformers itself has a "
            f"KL of {floor:.2g}. That is no fault of the engine. Calibrate it again, or use dynamic scales."
        )
        findings.append(warning("logits", "rounding-ruins-model", text))
    if plan.replays_blocks or is_within(floor, RUINOUS_KL):
        return findings, []
    reason = "the noise floor of its quantised activations is too high to judge by"
    return findings, _for_outputs(reason, "Check it with --engine vllm in eager mode, where blocks are replayed.")


def _ruinous_dtype(numbers: Measurements, plan: Plan, dtype: str | None) -> tuple[list[Finding], list[Gap]]:
    if is_within(floor := _kl_floor(numbers), RUINOUS_KL):
        return [], []
    way_out = "Serve it in float32." if dtype == "float16" else "Serve it in float16 or float32."
    text = f"{dtype} ruins this model: in that dtype, transformers itself has a KL of {floor:.2g}. {way_out}"
    findings = [warning("logits", "dtype-ruins-model", text)] if len(numbers.positions) >= LEAST_FOR_RUIN else []
    if plan.replays_blocks:  # Replay judges each block on the engine's own input, so a high floor hides nothing.
        return findings, []
    return findings, _for_outputs(f"the noise floor of {dtype} is too high to judge by", way_out)


def _layers(plan: Plan, numbers: Measurements, limits: Limits) -> list[CheckResult]:
    reason = plan.why_no_layers or numbers.trace_problem or "no rows were recorded"
    depths = not_run("layer-logits", reason if plan.explain or not numbers.blocks else NOT_ASKED)
    if numbers.blocks and not plan.lens:
        depths = not_run("layer-logits", "this model's head cannot read the stream of an earlier layer")
    if plan.from_cache:
        depths = not_run("layer-logits", "a compiled engine does not show the stream between its layers")
    if numbers.depths:
        depths = check_layer_logits(numbers, limits)
    if not numbers.blocks:
        return [depths, not_run("layers", reason)]
    blocks = check_cached_layers(numbers, limits) if plan.from_cache else check_layers(numbers, limits)
    if numbers.unreplayed and blocks.state == "passed":
        return [depths, replace(not_run("layers", reason), metrics=blocks.metrics)]
    return [depths, blocks]


def _weights(plan: Plan, measured: Measured, limits: Limits) -> CheckResult:
    if not measured.numbers.weights:
        return not_run("weights", plan.why_no_weights or "the weights were not probed")
    numbers = measured.numbers
    return check_weights(
        numbers.weights, measured.missing_tensors, left_to_replay(plan, measured), limits, bool(numbers.blocks)
    )
