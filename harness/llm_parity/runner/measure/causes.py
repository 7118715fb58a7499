"""Likely causes of a failure, found by trying them."""

from pathlib import Path

from llm_parity.checks.limits import Limits
from llm_parity.checks.logits import check_logits
from llm_parity.checks.result import CheckResult, times
from llm_parity.engines.protocol import LoadedEngine, TraceRequest
from llm_parity.records.finding import Finding, error, info, listing
from llm_parity.records.measurements import Part
from llm_parity.reference.comparing.alignment import Alignment
from llm_parity.reference.comparing.measure import measure
from llm_parity.reference.comparing.parts import Parts
from llm_parity.reference.models.batch import sequences_of
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.runner.observe import Observation
from llm_parity.runner.planning.prepare import Prepared
from llm_parity.system import cache


def explain(
    prepared: Prepared, seen: Observation, outcomes: list[CheckResult], reference: Reference, limits: Limits
) -> list[Finding]:
    numeric = [o for o in outcomes if o.check in ("tokens", "logits", "layers", "weights") and o.state == "failed"]
    if not numeric:
        return []
    if prepared.intent.bases_differ:
        return [_bases_differ(prepared)]
    failing = sorted({request for outcome in numeric for request in outcome.requests})
    return [*_wrong_adapter(prepared, seen, failing, reference, limits), *_wrong_path(seen, failing)]


def _bases_differ(prepared: Prepared) -> Finding:
    wanted = prepared.case.reference_format or ""
    if wanted.startswith("bnb"):
        text = (
            f"The bases differ: the reference runs the base in {wanted}, as QLoRA training did, and the engine runs "
            f"it unquantised. To serve what was trained, quantise the base too (--format {wanted}; in vLLM, "
            "quantization=bitsandbytes), or merge into the dequantised base: `parity repair --merge-into dequantised`."
        )
    else:
        text = "The bases differ: the engine runs the base quantised, and the reference does not. Serve it unquantised."
    return error("checkpoint", "bases-differ", text)


def _wrong_adapter(
    prepared: Prepared, seen: Observation, failing: list[int], reference: Reference, limits: Limits
) -> list[Finding]:
    """Does the engine's output fit another adapter, or none?"""

    def called(adapter: int | None) -> str:
        return "the base model" if adapter is None else f"the adapter {Path(prepared.adapters[adapter].source).name}"

    requests = list(seen.workload.requests)
    for index in failing[:1] if prepared.adapters else ():
        asked = requests[index].adapter
        for other in (choice for choice in (None, *range(len(prepared.adapters))) if choice != asked):
            requests[index] = requests[index].but(adapter=other)
            trial = measure(reference, seen.workload.but(requests=tuple(requests)), seen.trace, only=[index])
            outcome = check_logits(trial, limits)
            own = [position.error or 0 for position in seen.measured.positions if position.request == index]
            if outcome.state == "passed" and 2 * sum(p.error or 0 for p in trial.positions) < sum(own):
                text = f"Request {index} asked for {called(asked)}, and its logits are those of {called(other)}."
                if other is None:
                    return [error("logits", "adapter-ignored", f"{text} The engine ignores the adapter.")]
                way_out = "Until the engine is mended, do not batch requests for the base with those for adapters."
                return [error("logits", "adapter-leaked", f"{text} {way_out if asked is None else ''}".strip())]
    return []


def _wrong_path(seen: Observation, failing: list[int]) -> list[Finding]:
    """Is there something that all failing requests share, and no passing one has?"""
    requests, completions = seen.workload.requests, seen.trace.completions
    crowded = {index for batch in seen.workload.batches() if len(batch) > 1 for index in batch}
    cached = {index for index, completion in enumerate(completions) if completion.cached_tokens}
    for group, what in ((cached, "the prefix cache was hit"), (crowded, "requests are batched")):
        if failing and set(failing) <= group and len(group) < len(requests):
            return [info("scenario", "fault-path", f"The fault shows only where {what}: requests {listing(failing)}.")]
    return []


def narrow(prepared: Prepared, served: LoadedEngine, reference: Reference, block: str, limits: Limits) -> list[Finding]:
    """Runs the engine again, with probes inside one block."""
    family, workload = prepared.intent.truth.family, prepared.workload
    if family is None or block.rpartition(".")[2] not in (family.attention.block, family.mlp.block):
        return []
    variant = reference.variant(workload.requests[0].adapter)
    if not isinstance(variant, StreamedReference) or not (taps := Parts(variant.truth, block).taps):
        return []
    found: list[Part] = []
    with cache.scratch() as folder, computing():
        trace = served.generate(workload, TraceRequest(folder, taps), prepared.tokenizer)
        sequences = sequences_of(workload, trace.completions)
        alignment = Alignment(trace.ranks, taps, workload, sequences)
        for adapter, batch in reference.batches(workload, list(filter(alignment.covers, sequences))):
            parts = Parts(variant.truth, block).attach(batch, alignment)
            reference.variant(adapter).run(batch, [parts])
            found += parts.parts
    faulty = [part for part in found if max(part.score, *part.heads.values(), 0) > limits.block]
    if not faulty:
        return []
    # A wrong projection makes everything after it wrong too.
    projections = [part for part in faulty if part.name.startswith(block) and not part.name.endswith(taps[-2].module)]
    return [
        _part_finding(part, block, limits) for part in {(p.name, p.rank): p for p in projections or faulty}.values()
    ]


def _part_finding(part: Part, block: str, limits: Limits) -> Finding:
    heads = [head for head, score in part.heads.items() if score > limits.block]
    what = part.name if "." in part.name else f"the {part.name}"
    what = f"attention head{'s' * (len(heads) > 1)} {listing(heads, 8)}" if heads else what
    rank = "" if part.rank is None else f" on rank {part.rank}"
    score = times(max(part.score, *part.heads.values(), 0), limits.block)
    return info("layers", "fault-part", f"Within it, the fault is in {what}{rank}: {score}.", block)
