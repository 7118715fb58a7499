"""The second step: the reference measures a capture. No engine is needed."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints.layout import Layout
from llm_parity.checks.adapters import lost_to_rounding
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.registry import config_of
from llm_parity.errors import SetupError, describe
from llm_parity.measure import copies, quantising, shortfalls, values
from llm_parity.measure.recovering import with_token_ids
from llm_parity.measure.references import References
from llm_parity.measure.traces import measure
from llm_parity.records import internals as stored_internals
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.coverage import Gap, Plan
from llm_parity.records.finding import Finding, info, listing
from llm_parity.records.internals import Internals
from llm_parity.records.measurements import Cost, Measurements
from llm_parity.records.trace import Generated, Steps, Trace, ranks_in
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.reference import computing
from llm_parity.system.progress import Say

_TOWER = "Only its language model was checked, on text. What it has for other input was not: {}."


@dataclass(frozen=True)
class Measured:
    """All that judging needs beside the capture."""

    numbers: Measurements
    engine_config: EngineConfig
    workload: Workload
    """With the prompts as the engine read them. The text check says if those are the wrong ones."""
    completions: list[Generated]
    """With token ids, also where the engine gave only text."""
    requests_without_token_ids: list[int]
    """The requests whose tokens could not be told from their text."""
    trace: Trace
    """With no more tokens than were asked for."""
    steps: Steps
    inspection: list[Finding]
    gaps: list[Gap]
    layout: Layout | None
    missing_tensors: list[str]
    unprobed_tensors: list[str]
    unmodelled: str | None
    """Arithmetic of the engine's that the twin cannot copy."""
    unquantised_source: str | None
    cost: Cost | None
    rounds_activations: bool
    """To 8 bits, by a scheme other than BNB's or GGUF's."""


def measure_capture(capture: Capture, answers: Answers, files: CaseFiles, references: References, say: Say) -> Measured:
    plan, reference, original = answers.plan, references.truth, files.sources.original
    workload, given = _as_the_engine_read_it(capture, answers, len(files.engine_adapters))
    try:
        ranks, internals = ranks_in(capture.folder), stored_internals.load(capture.folder)
    except Exception as error:
        raise SetupError(f"What the probes wrote cannot be read ({describe(error, 200)}). Run it again.") from None
    steps = ranks[0].steps if ranks else []
    if any(not 0 <= request < len(given) for step in steps for request, _, _ in step):
        raise SetupError("The engine ran requests that the capture does not have. Record it again.")
    if internals and not plan.weights:
        internals = Internals([], internals.rotary)
    completions, requests_without_token_ids = with_token_ids(reference, workload, given, files.tokenizer)
    asked = zip(workload.requests, completions, strict=True)
    trace = Trace([replace(one, token_ids=one.token_ids[: request.max_tokens]) for request, one in asked], ranks)

    def compare() -> Measurements:
        say("Replaying on the reference")
        with computing():
            lens, effects = plan.explain and plan.lens, not files.reference_has_adapter_merged
            return _as_planned(
                measure(reference, workload, trace, [*plan.taps], internals, lens=lens, effects=effects), plan
            )

    # Formats with equal weights give equal traces, and then the reference's work is done already.
    numbers = references.remembered(compare, "numbers", workload, trace.completions, plan, capture.files)
    config = config_of(capture.case)
    unmodelled = config.unmodelled_arithmetic(files.engine_model, plan.kernels)
    inspection, gaps = [*files.findings, *values.made_up_or_skipped(files, workload, reference)], [*numbers.gaps]
    copy = references.remembered(
        lambda: copies.compare_in_case(files, references.plan), "copy", files.engine_model.fingerprint
    )
    inspection, gaps = [*inspection, *copy.findings], [*gaps, *copy.gaps]
    if _is_all_lora(files):
        inspection += lost_to_rounding(numbers, capture.case.dtype)
    inspection += quantising.notes_on(plan.kernels or ())
    if numbers.gaps or not all(position.truth_finite for position in numbers.positions):
        inspection += values.not_finite_tensors(files)
    if original.layout and original.layout.towers:
        inspection.append(info("checkpoint", "tower-not-checked", _TOWER.format(listing(original.layout.towers))))
    if requests_without_token_ids:
        numbered = listing(requests_without_token_ids)
        reason = f"the server's text does not tell which tokens it generated for requests {numbered}"
        gaps.append(Gap(check="tokens", reason=reason, way_out="Let it give log-probabilities, or use other prompts."))
    gaps += shortfalls.of_probes(plan, numbers, ranks, config.ranks, original, has_internals=bool(internals))
    return Measured(
        numbers=numbers,
        engine_config=config,
        workload=workload,
        completions=completions,
        requests_without_token_ids=requests_without_token_ids,
        trace=trace,
        steps=steps,
        inspection=inspection,
        gaps=gaps,
        layout=original.layout,
        missing_tensors=_missing(files) if plan.weights else [],
        unprobed_tensors=shortfalls.left_to_replay(plan, numbers, original),
        unmodelled=unmodelled,
        unquantised_source=None if original.quantisation else original.source,
        cost=quantising.cost_of(files, workload, references, numbers, unmodelled) if plan.explain else None,
        rounds_activations=quantising.rounds_activations(reference.spec),
    )


def _as_planned(numbers: Measurements, plan: Plan) -> Measurements:
    """Add what the engine showed of its blocks before it ran."""
    blocks, kernels = numbers.blocks, plan.truncating_blocks
    if kernels is not None:
        blocks = [replace(block, may_truncate=block.name in kernels) for block in blocks]
    return replace(numbers, blocks=blocks, uncalled_blocks=[*plan.uncalled_blocks, *numbers.uncalled_blocks])


def _is_all_lora(files: CaseFiles) -> bool:
    """Whether a finished fine-tune lies in its LoRA matrices alone. One that is still in training may be weak yet."""
    others = ("adapter-extra-changed", "adapter-extra-unchecked", "adapter-vocabulary-larger", "adapter-zero")
    return bool(files.engine_model.weight_files) and not any(finding.code in others for finding in files.findings)


def _missing(files: CaseFiles) -> list[str]:
    model = files.engine_model
    return [name for name in (model.layout.text_tensors if model.layout else ()) if name not in model.tensors]


def _as_the_engine_read_it(capture: Capture, answers: Answers, adapters: int) -> tuple[Workload, list[Generated]]:
    """A request that has no answer gets an empty one."""
    requests = capture.workload.requests if capture.workload else ()
    if not capture.workload or not requests or len(answers.completions) > len(requests):
        raise SetupError("The capture has answers to requests that it does not have. Record it again.")
    given = [*answers.completions, *[Generated([])] * (len(requests) - len(answers.completions))]
    read = [r.with_prompt(tuple(c.prompt_ids)) if c.prompt_ids else r for r, c in zip(requests, given, strict=True)]
    ids = [token for r, c in zip(read, given, strict=True) for token in (*r.token_ids, *c.token_ids)]
    sound = all(r.token_ids and r.max_tokens > 0 and 0 <= (r.adapter or 0) < max(adapters, 1) for r in read)
    if not sound or not all(0 <= token < 2**31 for token in ids):
        raise SetupError("The capture has a request or a token that cannot be. Record it again.")
    return capture.workload.but(requests=tuple(read)), given
