"""Block replay of the first layers alone, for a search that knows where its fault lies."""

from dataclasses import replace
from functools import partial

from llm_parity.measure.alignment import Alignment
from llm_parity.measure.floors import floor_spread
from llm_parity.measure.ledger import Ledger, joined_blocks
from llm_parity.measure.operands import Forms
from llm_parity.measure.replay import Replay
from llm_parity.measure.spans import in_spans_if_long
from llm_parity.records.measurements import Block
from llm_parity.records.trace import Tap, Trace
from llm_parity.records.workload import Workload
from llm_parity.reference.models.as_served import known_exactly
from llm_parity.reference.models.batch import Batch, sequences_of
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference, walk


def replay_through(reference: Reference, workload: Workload, trace: Trace, taps: list[Tap], layer: int) -> list[Block]:
    """Replay the layers up to this one. The result is empty unless every request can be replayed."""
    sequences = sequences_of(workload, trace.completions)
    alignment = Alignment(trace.ranks, taps, workload, sequences)
    if not all(map(alignment.covers, sequences)):
        return []

    def replayed(variant: StreamedReference, batch: Batch, forms: Forms) -> list[Block]:
        replay, rounds = (
            Replay(variant.layout, taps, Ledger(batch, alignment), forms),
            known_exactly(variant.fp32, taps),
        )
        passes = [
            Pass(side, padded, True, rounds) for padded in variant.padded_batches(batch) for side in variant.sides
        ]
        walk([variant], passes, replay, layer)
        return replay.blocks

    blocks = []
    with computing():
        for adapter, batch in reference.batches(workload, sequences):
            variant = reference.variant(adapter)
            assert isinstance(variant, StreamedReference)
            blocks += in_spans_if_long(variant, batch, alignment, taps, partial(replayed, variant))
    return [replace(block, floor=block.floor * floor_spread(reference.spec)) for block in joined_blocks(blocks)]
