"""The second step: the reference measures a capture. No engine is needed."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints.layout import Layout
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.protocol import Traits
from llm_parity.engines.registry import config_of, unchecked_traits_of
from llm_parity.errors import SetupError, describe
from llm_parity.measure import quantising
from llm_parity.measure.copies import CopyMeasurements, measure_copy_in_case
from llm_parity.measure.images import ImageMeasurements, measure_images
from llm_parity.measure.loading import LoadReport, load_reports, not_finite_tensors
from llm_parity.measure.recovering import with_token_ids
from llm_parity.measure.references import References
from llm_parity.measure.sampler.requests import measure_samplers
from llm_parity.measure.traces import measure
from llm_parity.records import internals as stored_internals
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.coverage import Plan
from llm_parity.records.finding import Finding
from llm_parity.records.internals import Internals
from llm_parity.records.measurements import Cost, Measurements
from llm_parity.records.sampling import SamplerMeasurement
from llm_parity.records.trace import Generated, Steps, Trace, ranks_in
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.lengths import lengths_named_by
from llm_parity.reference.models.reference import computing
from llm_parity.system.progress import Say


@dataclass(frozen=True)
class Measured:
    """All that judging needs beside the capture."""

    numbers: Measurements
    engine_config: EngineConfig
    traits: Traits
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
    """What the files showed before anything ran."""
    load_reports: list[LoadReport]
    not_finite_tensors: list[Finding]
    copy: CopyMeasurements | None
    has_weight_files: bool
    """False for a model in a trainer's memory."""
    has_internals: bool
    layout: Layout | None
    context: int
    """The model's own."""
    named_lengths: dict[str, int]
    missing_tensors: list[str]
    unmodelled: str | None
    """Arithmetic of the engine's that the same-dtype reference cannot copy."""
    unquantised_source: str | None
    cost: Cost | None
    rounds_activations: bool
    """To 8 bits, by a scheme other than BNB's or GGUF's."""
    samplers: dict[int, SamplerMeasurement]
    """By the number of the request to the API."""
    images: ImageMeasurements | None = None


def measure_capture(capture: Capture, answers: Answers, files: CaseFiles, references: References, say: Say) -> Measured:
    plan, reference, original = answers.plan, references.fp32, files.sources.original
    workload, answered = _as_the_engine_read_it(capture, answers, len(files.engine_adapters))
    try:
        ranks, internals = ranks_in(capture.folder), stored_internals.load(capture.folder)
    except Exception as error:
        raise SetupError(f"What the probes wrote cannot be read ({describe(error, 200)}). Run it again.") from None
    steps = ranks[0].steps if ranks else []
    if any(not 0 <= request < len(answered) for step in steps for request, _, _ in step):
        raise SetupError("The engine ran requests that the capture does not have. Record it again.")
    if internals and not plan.weights:
        internals = Internals([], internals.rotary)
    completions, requests_without_token_ids = with_token_ids(reference, workload, answered, files.tokenizer)
    asked = zip(workload.requests, completions, strict=True)
    trace = Trace(
        [replace(completion, token_ids=completion.token_ids[: request.max_tokens]) for request, completion in asked],
        ranks,
    )

    images, only = None, None
    if capture.workload and workload.with_images:
        say("Replaying the vision tower")
        with computing():
            images = measure_images(reference, capture.workload, completions, capture.folder, ranks)
        # The reference cannot put the images into other tokens than its processor's.
        only = [at for at in range(len(completions)) if at not in images.with_other_tokens]

    def compare() -> Measurements:
        say("Replaying on the reference")
        with computing():
            lens, effects = plan.explain and plan.lens, not files.reference_has_adapter_merged
            options = {"lens": lens, "effects": effects, "suspects": True, "from_cache": plan.from_cache}
            numbers = measure(reference, workload, trace, [*plan.taps], internals, only, **options)
            return _as_planned(numbers, plan)

    # Formats with equal weights give equal traces, and then the reference's work is done already.
    numbers = references.remembered(compare, "numbers", workload, trace.completions, plan, capture.files)
    config = config_of(capture.case)
    unmodelled = config.unmodelled_arithmetic(files.engine_model, plan.kernels)
    reports = load_reports(workload, reference)
    copy = references.remembered(
        lambda: measure_copy_in_case(files, references.plan), "copy", files.engine_model.fingerprint
    )
    is_finite = not numbers.gaps and all(position.fp32_finite for position in numbers.positions)
    samplers = {}
    if answers.api and not unmodelled:
        with computing():
            samplers = measure_samplers(workload.api, answers.api, reference, files.tokenizer, numbers.unit)
    return Measured(
        numbers=numbers,
        engine_config=config,
        traits=unchecked_traits_of(capture.case),
        workload=workload,
        completions=completions,
        requests_without_token_ids=requests_without_token_ids,
        trace=trace,
        steps=steps,
        inspection=list(files.findings),
        load_reports=reports,
        not_finite_tensors=[] if is_finite else not_finite_tensors(files),
        copy=copy,
        has_weight_files=bool(files.engine_model.weight_files),
        has_internals=internals is not None,
        layout=original.layout,
        context=original.context,
        named_lengths=lengths_named_by(original, capture.case.trust_remote_code),
        missing_tensors=_missing(files) if plan.weights else [],
        unmodelled=unmodelled,
        unquantised_source=None if original.quantisation else original.source,
        cost=quantising.cost_of(files, workload, references, numbers, unmodelled) if plan.explain else None,
        rounds_activations=quantising.rounds_activations(reference.spec),
        samplers=samplers,
        images=images,
    )


def _as_planned(numbers: Measurements, plan: Plan) -> Measurements:
    """Add what the engine showed of its blocks before it ran."""
    blocks, kernels = numbers.blocks, plan.truncating_blocks
    if kernels is not None:
        blocks = [replace(block, may_truncate=block.name in kernels) for block in blocks]
    return replace(numbers, blocks=blocks, uncalled_blocks=[*plan.uncalled_blocks, *numbers.uncalled_blocks])


def _missing(files: CaseFiles) -> list[str]:
    model = files.engine_model
    return [name for name in (model.layout.text_tensors if model.layout else ()) if name not in model.tensors]


def _as_the_engine_read_it(capture: Capture, answers: Answers, adapters: int) -> tuple[Workload, list[Generated]]:
    """Return the requests with the prompts that the engine read, and a completion for each, if only an empty one."""
    requests = capture.workload.requests if capture.workload else ()
    if not capture.workload or not requests or len(answers.completions) > len(requests):
        raise SetupError("The capture has answers to requests that it does not have. Record it again.")
    completions = [*answers.completions, *[Generated([])] * (len(requests) - len(answers.completions))]
    read = [
        r.with_prompt(tuple(c.prompt_ids)) if c.prompt_ids else r for r, c in zip(requests, completions, strict=True)
    ]
    ids = [token for r, c in zip(read, completions, strict=True) for token in (*r.token_ids, *c.token_ids)]
    sound = all(r.token_ids and r.max_tokens > 0 and 0 <= (r.adapter or 0) < max(adapters, 1) for r in read)
    sound = sound and all(0 <= (request.adapter or 0) < max(adapters, 1) for request in capture.workload.api)
    if not sound or not all(0 <= token < 2**31 for token in ids):
        raise SetupError("The capture has a request or a token that cannot be. Record it again.")
    return capture.workload.but(requests=tuple(read)), completions
