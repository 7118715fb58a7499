"""Narrows a fault down within one block. That takes a second run of the engine, with other taps."""

from llm_parity.checks.limits import Limits
from llm_parity.checks.result import times
from llm_parity.engines.protocol import LoadedEngine, TraceRequest, Vocabulary
from llm_parity.measure.alignment import Alignment
from llm_parity.measure.ledger import Ledger
from llm_parity.measure.parts import Parts, taps_within
from llm_parity.records.finding import Finding, info, listing
from llm_parity.records.measurements import Part
from llm_parity.records.workload import Workload
from llm_parity.reference.models.batch import sequences_of
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.system import cache


def narrow(
    engine: LoadedEngine, reference: Reference, workload: Workload, vocabulary: Vocabulary, block: str, limits: Limits
) -> list[Finding]:
    layout = reference.spec.layout
    if layout is None or engine.taps is None or not reference.has_layers:
        return []
    if not (wanted := taps_within(layout, block, engine.taps.pair_modules().taps)):
        return []
    parts_found: list[Part] = []
    with cache.scratch() as folder, computing():
        trace = engine.trace(workload, TraceRequest(folder, wanted), vocabulary)
        taps = trace.recorded(wanted)
        if not {wanted[0], *wanted[-2:]} <= set(taps):
            return []
        sequences = sequences_of(workload, trace.completions)
        alignment = Alignment(trace.ranks, taps, workload, sequences)
        for adapter, batch in reference.batches(workload, list(filter(alignment.covers, sequences))):
            variant, parts = reference.variant(adapter), Parts(layout, taps, Ledger(batch, alignment))
            assert isinstance(variant, StreamedReference)
            variant.run(batch, parts)
            parts_found += parts.parts(variant.sides[1].unit(block))
    faulty = [part for part in parts_found if max(part.score, *part.heads.values(), 0) > limits.block]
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
