"""Likely causes of a failure, found by trying them."""

from dataclasses import dataclass
from pathlib import Path

from llm_parity.checkpoints.formats import FORMATS
from llm_parity.checks.adapters import settings_hint
from llm_parity.checks.block_scores import score_blocks
from llm_parity.checks.files import check_files
from llm_parity.checks.limits import TIMES_NEARER, Limits
from llm_parity.checks.logits import check_logits
from llm_parity.checks.result import CheckResult
from llm_parity.checks.staleness import stale_prefix, stale_tensors
from llm_parity.checks.tokens import check_tokens
from llm_parity.checks.weights import faulty_weights
from llm_parity.engines.registry import config_of
from llm_parity.measure.captures import Measured
from llm_parity.measure.recovering import with_token_ids
from llm_parity.measure.references import References
from llm_parity.measure.traces import measure
from llm_parity.pipeline.explain.images import image_causes
from llm_parity.pipeline.explain.misreading import misread_setting
from llm_parity.pipeline.explain.served_adapters import served_adapter_causes
from llm_parity.records.capture import Answers
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding, error, info, listing
from llm_parity.records.measurements import Measurements
from llm_parity.records.trace import Trace
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.reference import Reference

_MOST_TRIED = 32


@dataclass(frozen=True)
class Cause:
    finding: Finding
    explains: tuple[int, ...] = ()
    """The requests in which nothing else is wrong."""


def likely_causes(
    case: Case,
    answers: Answers,
    files: CaseFiles,
    measured: Measured,
    results: list[CheckResult],
    references: References,
    limits: Limits,
) -> list[Cause]:
    numeric = [r for r in results if r.check in ("tokens", "logits", "layers", "weights") and r.state == "failed"]
    file_findings, _ = check_files(measured, answers.plan, case.dtype)
    if not numeric or any(finding.is_cause for finding in file_findings):
        return []
    if references.plan.bases_differ:
        cause = _bases_differ(case.reference_format or "").but(is_cause=True)
        if FORMATS[case.reference_format or ""].quantises and files.sources.adapters:
            cause = cause.but(
                mend=(
                    files.sources.adapters[0].source,
                    "--merge-into",
                    "dequantised",
                    "--base",
                    files.sources.model.source,
                )
            )
        return [Cause(cause)]
    failing = failing_requests(results)
    faulty = faulty_weights(measured.numbers.weights, limits)
    wrong = {name for weight in faulty for name in (weight.name, *weight.covers)}
    stale = [Cause(finding) for finding in stale_tensors(answers.reload, wrong)] if answers.reload else []
    stale += [Cause(finding, (at,)) for finding, at in stale_prefix(measured.workload, measured.completions, failing)]
    if stale:
        return stale
    if any(finding.is_cause for result in results if result.check == "images" for finding in result.findings):
        return []
    if of_images := image_causes(measured, answers.plan, failing, references.fp32, limits):
        return [Cause(*cause) for cause in of_images]
    adapters = _wrong_adapter(case, answers, files, measured, failing, references.fp32, limits)
    if not adapters and measured.traits.is_server:
        adapters = list(map(Cause, served_adapter_causes(files, measured, failing, faulty)))
    settings = []
    if not adapters and not answers.plan.from_cache and all(weight.name.endswith(".lora") for weight in faulty):
        settings = [misread_setting(measured, [*answers.plan.taps], references.fp32, limits)]
    return [*adapters, *map(Cause, filter(None, settings)), *map(Cause, _wrong_path(measured, failing))]


def failing_requests(results: list[CheckResult]) -> list[int]:
    return sorted({request for result in results if result.state == "failed" for request in result.requests})


def wraps_prompts(files: CaseFiles, measured: Measured, reference: Reference, limits: Limits) -> bool:
    """Return whether a server's text fits its prompt put into the chat template, and not the prompt itself."""
    tokenizer = files.tokenizer
    greedy = [
        at for at, completion in enumerate(measured.completions) if measured.workload.requests[at].sampling.is_greedy
    ]
    from_text = [at for at in greedy if measured.completions[at].ids_from_text and measured.completions[at].text][:4]
    if not from_text or not tokenizer.has_chat_template:
        return False
    requests = []
    for request in (measured.workload.requests[at] for at in from_text):
        chat = [{"role": "user", "content": tokenizer.decode(list(request.token_ids), skip_special=True)}]
        requests.append(request.with_prompt(tuple(tokenizer.encode_chat([*chat]))))
    workload = measured.workload.but(requests=tuple(requests))
    completions, requests_without_token_ids = with_token_ids(
        reference, workload, [measured.completions[at] for at in from_text], tokenizer
    )
    whole = all(
        len(completion.token_ids) == request.max_tokens or set(completion.token_ids[-1:]) & tokenizer.stop_tokens
        for request, completion in zip(requests, completions, strict=True)
    )
    trial = measure(reference, workload, Trace(completions))
    return whole and not requests_without_token_ids and check_tokens(trial, limits, str).state == "passed"


def _bases_differ(wanted: str) -> Finding:
    if FORMATS[wanted].quantises:
        text = (
            f"The bases differ: the reference runs the base in {wanted}, as QLoRA training did, and the engine runs "
            f"it unquantised. To serve what was trained, quantise the base too (--format {wanted}; in vLLM, "
            "quantization=bitsandbytes), or merge into the dequantised base."
        )
    else:
        text = "The bases differ: the engine runs the base quantised, and the reference does not. Serve it unquantised."
    return error("checkpoint", "bases-differ", text)


def _wrong_adapter(
    case: Case,
    answers: Answers,
    files: CaseFiles,
    measured: Measured,
    failing: list[int],
    reference: Reference,
    limits: Limits,
) -> list[Cause]:
    """Find another adapter, or none, that the engine's output fits.

    It explains a request whose blocks then pass too.
    """
    adapters, requests = files.engine_adapters, measured.workload.requests
    causes: dict[int, Cause] = {}

    def distance(numbers: Measurements, index: int) -> float:
        return sum(position.error or 0 for position in numbers.positions if position.request == index)

    for other in (None, *range(len(adapters))) if adapters else ():
        tried = [index for index in failing[:_MOST_TRIED] if requests[index].adapter != other and index not in causes]
        swapped = tuple(request.but(adapter=other) if at in tried else request for at, request in enumerate(requests))
        workload = measured.workload.but(requests=swapped)
        trial = measure(reference, workload, measured.trace, only=tried)
        wrong = check_logits(trial, limits).requests
        fitting = [
            at
            for at in tried
            if at not in wrong and TIMES_NEARER * distance(trial, at) < distance(measured.numbers, at)
        ]
        if not fitting:
            continue
        taps, from_cache = [*answers.plan.taps], answers.plan.from_cache
        replayed = measure(reference, workload, measured.trace, taps, only=fitting, lens=False, from_cache=from_cache)
        still_wrong = {at for item in score_blocks(replayed.blocks, limits) for at in item.faulty_requests}
        for index in fitting:
            finding = _served_instead(index, requests[index].adapter, other, case, files)
            causes[index] = Cause(finding, () if index in still_wrong else (index,))
    return [causes[index] for index in sorted(causes)]


def _served_instead(index: int, asked: int | None, served: int | None, case: Case, files: CaseFiles) -> Finding:
    def called(adapter: int | None) -> str:
        if adapter is None:
            return "the base model"
        if adapter >= len(files.sources.adapters):
            return f"test adapter {adapter + 1}"
        return f"the adapter {Path(files.engine_adapters[adapter].source).name}"

    text = f"Request {index} asked for {called(asked)}, and its logits are those of {called(served)}."
    if served is None:
        text += f" The engine ignores the adapter.{settings_hint(config_of(case).lora_flags)}"
    elif asked is None:
        text += " Until the engine is fixed, do not batch requests for the base with those for adapters."
    return error("logits", "adapter-ignored" if served is None else "adapter-leaked", text).but(is_cause=True)


def _wrong_path(measured: Measured, failing: list[int]) -> list[Finding]:
    """Report what all failing requests share, and no passing one has."""
    requests, completions = measured.workload.requests, measured.completions
    crowded = {index for batch in measured.workload.batches() if len(batch) > 1 for index in batch}
    cached = {index for index, completion in enumerate(completions) if completion.cached_tokens}
    resumed = {index for index, completion in enumerate(completions) if completion.preemptions}
    sampling = {request.schedule.batch for request in requests if request.sampling.temperature}
    paths = {"a request was preempted": resumed, "the prefix cache was hit": cached}
    if not any(request.part for request in requests):  # Parts differ in more than their batches.
        beside_sampled = {at for at, request in enumerate(requests) if request.schedule.batch in sampling}
        paths |= {"the batch has a sampled request": beside_sampled, "requests are batched": crowded}
    for what, group in paths.items():
        if failing and set(failing) <= group and len(group) < len(requests):
            return [info("scenario", "fault-path", f"The fault shows only where {what}: requests {listing(failing)}.")]
    return []
