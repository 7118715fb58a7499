"""From an engine's trace to measurements: the reference is teacher-forced on the engine's tokens."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from llm_parity.measure.adapter_effect import RoundingOfUpdate, with_effects
from llm_parity.measure.alignment import Alignment, lost_taps
from llm_parity.measure.cached.replay import CacheReplay
from llm_parity.measure.expert_audit import audit_expert_values, audit_experts
from llm_parity.measure.floors import floor_spread, set_aside_unjudged, widen_floors
from llm_parity.measure.ledger import Ledger, joined_blocks
from llm_parity.measure.lens import Lens
from llm_parity.measure.operands import Forms
from llm_parity.measure.outliers import with_floors_redrawn
from llm_parity.measure.positions import compare_positions
from llm_parity.measure.replay import Replay
from llm_parity.measure.rotary import replay_rotaries
from llm_parity.measure.scoring import compare_rows
from llm_parity.measure.spans import in_spans_if_long
from llm_parity.measure.sums import SumsIn16Bits
from llm_parity.measure.suspects.projecting import Bench
from llm_parity.measure.suspects.routine import try_routine_suspects
from llm_parity.measure.weight_audit import audit_adapter, audit_weights
from llm_parity.records.internals import Internals
from llm_parity.records.measurements import Block, Measurements, Position, PromptError
from llm_parity.records.trace import LOGITS, Tap, Trace
from llm_parity.records.workload import Workload
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.as_served import known_exactly
from llm_parity.reference.models.batch import Batch, Sequence, sequences_of
from llm_parity.reference.models.reference import Logits, Reference, Variant, computing
from llm_parity.reference.models.streamed import Outcome, StreamedReference

_LOGIT_ROWS = 64
ScoreHead = Callable[[np.ndarray, torch.Tensor, np.ndarray | None], None]
"""Takes rows of the batch, the engine's logits for them, and the steps that gave those."""


def measure(
    reference: Reference,
    workload: Workload,
    trace: Trace,
    taps: list[Tap] | None = None,
    internals: Internals | None = None,
    only: list[int] | None = None,
    lens: bool = True,
    effects: bool = False,
    suspects: bool = False,
    from_cache: bool = False,
) -> Measurements:
    """Measure a trace.

    With `effects`, requests for an adapter also run on the base, to measure how much of its update is served.
    With `from_cache`, the taps are a compiled engine's.
    """
    measurements = Measurements(unit=arithmetic.rounding_unit(getattr(torch, reference.spec.dtype)))
    sequences = [s for s in sequences_of(workload, trace.completions) if only is None or s.request in only]
    if taps and (layout := reference.spec.layout):
        lost = lost_taps(trace.ranks, taps, layout)
        measurements.lost_taps = [tap.module for tap in lost]
        measurements.uncalled_blocks = [block for block in layout.main_blocks if Tap(block) in lost]
        taps = [tap for tap in taps if tap not in lost]
    alignment = Alignment(trace.ranks, taps, workload, sequences) if taps else None
    traced = [sequence for sequence in sequences if alignment and alignment.covers(sequence)]
    rest = [sequence for sequence in sequences if not (alignment and alignment.covers(sequence))]
    if alignment:
        measurements.trace_problem, measurements.unreplayed = alignment.problem, [sequence.request for sequence in rest]
    measurements.free_routing = bool(rest) and reference.spec.model.has_experts
    roundings: dict[int, RoundingOfUpdate] = defaultdict(RoundingOfUpdate)
    with computing():
        for group in (traced, rest):
            for adapter, batch in reference.batches(workload, group):
                variant, score_head, per_layer = reference.variant(adapter), None, None
                logits: Logits
                with contextlib.ExitStack() as stack:
                    if effects and adapter is not None:
                        stack.enter_context(roundings[adapter].watching(variant))
                    if taps and alignment and group is traced and isinstance(variant, StreamedReference):
                        how = _replay_from_cache if from_cache else partial(_replay, lens)
                        replay = partial(how, measurements, variant, taps, alignment)
                        if trace.completions[batch.sequences[0].request].prompt_logprobs:  # They need every row.
                            batch, logits, score_head, per_layer = replay(batch, Forms())
                        else:
                            batch, logits, score_head, per_layer = in_spans_if_long(
                                variant, batch, alignment, taps, replay
                            )
                    elif isinstance(variant, StreamedReference) and any(rank.sums_in_16_bits for rank in trace.ranks):
                        logits = variant.run(batch, SumsIn16Bits(batch))
                    else:
                        logits = variant.run(batch)
                base = _base_logits(reference, batch) if effects and adapter is not None else None
                positions = first_draw = _compare_logits(measurements, workload, trace, batch, logits, base, score_head)
                if isinstance(variant, StreamedReference):
                    positions = with_floors_redrawn(first_draw, variant, batch, floor_spread(reference.spec))
                    if per_layer and isinstance(logits, Outcome):
                        unsteady = [new for new, old in zip(positions, first_draw, strict=True) if new is not old]
                        measurements.depths += per_layer.depths(variant.fp32, logits, without=unsteady)
                measurements.positions += positions
                _compare_prompts(measurements, trace, batch, logits)
        if taps and alignment and traced and not from_cache:
            variant, own = _usual_variant(reference, workload, traced)
            if isinstance(variant, StreamedReference):
                measurements.blocks += replay_rotaries(variant, internals.rotary if internals else [])
                if suspects and (texts := [sequence for sequence in own if not sequence.chat]):
                    bench = Bench(variant, alignment, taps, floor_spread(reference.spec))
                    measurements.suspects = try_routine_suspects(bench, texts)
        if internals and internals.weights and reference.has_layers:
            _audit(measurements, reference, workload, internals)
    measurements.kept_by_rounding = {
        number: kept for number, rounding in roundings.items() if (kept := rounding.kept) is not None
    }
    measurements.blocks = joined_blocks(measurements.blocks)
    measurements.positions.sort(key=lambda position: (position.request, position.index))
    set_aside_unjudged(measurements, reference.spec.dtype)
    widen_floors(measurements, floor_spread(reference.spec))
    return measurements


def _usual_variant(
    reference: Reference, workload: Workload, sequences: list[Sequence]
) -> tuple[Variant, list[Sequence]]:
    """Return the reference with the first request's adapter, and the sequences that it can run."""
    adapter = workload.requests[sequences[0].request].adapter
    same = [sequence for sequence in sequences if workload.requests[sequence.request].adapter == adapter]
    return reference.variant(adapter), [s for _, batch in reference.batches(workload, same) for s in batch.sequences]


def _base_logits(reference: Reference, batch: Batch) -> Logits | None:
    """Return the base's logits, unless the batch has a token that the adapter added, or is one of spans."""
    size = reference.spec.model.vocab_size
    if any(max(sequence.tokens) >= size or sequence.earlier for sequence in batch.sequences):
        return None
    return reference.variant(None).run(batch, same_dtype=False)


def _replay_from_cache(
    measurements: Measurements,
    variant: StreamedReference,
    taps: list[Tap],
    alignment: Alignment,
    batch: Batch,
    forms: Forms,
) -> tuple[Batch, Logits, ScoreHead | None, Lens | None]:
    layout, ledger = variant.layout, Ledger(batch, alignment)
    replay = CacheReplay(layout, taps, ledger, forms)
    outcome = variant.run(batch, replay)
    measurements.blocks += ledger.blocks
    measurements.unreached_taps = measurements.unreached_taps or replay.unreached
    measurements.free_routing |= bool(layout.mixtures)
    has_final = Tap(layout.final_norm or "") in taps
    return batch, outcome, partial(_score_head, measurements, variant, ledger, outcome) if has_final else None, None


def _replay(
    with_lens: bool,
    measurements: Measurements,
    variant: StreamedReference,
    taps: list[Tap],
    alignment: Alignment,
    batch: Batch,
    forms: Forms,
) -> tuple[Batch, Logits, ScoreHead | None, Lens | None]:
    layout, ledger = variant.layout, Ledger(batch, alignment)
    lens = Lens(layout, taps, ledger) if with_lens and layout.final_norm and not measurements.depths else None
    replay = Replay(layout, taps, ledger, forms, lens)
    outcome = variant.run(ledger.batch, replay, rounds=known_exactly(variant.fp32, taps))
    measurements.blocks += replay.blocks
    measurements.unpaired_blocks, measurements.unreached_taps = (
        list(replay.unpaired),
        measurements.unreached_taps or replay.unreached,
    )
    measurements.has_angles |= replay.has_angles
    measurements.free_routing |= not replay.routing.is_followed
    return batch, outcome, partial(_score_head, measurements, variant, ledger, outcome), lens


def _score_head(
    measurements: Measurements,
    variant: StreamedReference,
    ledger: Ledger,
    outcome: Outcome,
    rows: np.ndarray,
    engine: torch.Tensor,
    steps: np.ndarray | None,
) -> None:
    if steps is not None:  # A preempted request's rows were computed again, after these logits came from them.
        same = ledger.steps_of(rows) == steps
        rows, engine = rows[same], engine[same]
    if not len(rows):
        return
    layout, (fp32, same_dtype) = variant.layout, outcome(rows, fed=True)
    width, unit = min(fp32.shape[1], engine.shape[1]), variant.sides[1].unit(layout.head)
    scores = compare_rows(engine[:, :width].to(fp32.device), fp32[:, :width], same_dtype[:, :width])
    measurements.blocks.append(Block(layout.head, layout.depth, "head", ledger.rows_at(rows), *scores, unit))


def _audit(measurements: Measurements, reference: Reference, workload: Workload, internals: Internals) -> None:
    # With the adapter in place, since it may bring tensors that replace the base's.
    adapted = reference.variant(min(workload.adapters, default=None))
    assert isinstance(adapted, StreamedReference)
    base = [probe for probe in internals.weights if probe.adapter is None]
    measurements.weights = audit_weights(base, adapted.sides[1])
    measurements.weights += audit_experts(internals.experts, adapted, len({probe.rank for probe in base}))
    measurements.weights += audit_expert_values(internals.histograms, adapted)
    for adapter in workload.adapters:
        variant = reference.variant(adapter)
        assert isinstance(variant, StreamedReference)
        probes = [probe for probe in internals.weights if probe.adapter == adapter]
        measurements.weights += audit_adapter(probes, variant.fp32)


def _compare_logits(
    measurements: Measurements,
    workload: Workload,
    trace: Trace,
    batch: Batch,
    logits: Logits,
    base: Logits | None,
    score_head: ScoreHead | None,
) -> list[Position]:
    compared = []
    recorded = trace.ranks[0] if trace.ranks and LOGITS in trace.ranks[0].taps else None
    where = recorded.logit_places if recorded else {}

    def keys_of(rows: np.ndarray) -> list[tuple[int, int]]:
        return list(zip(batch.rows.request[rows].tolist(), batch.rows.position[rows].tolist(), strict=True))

    has_logits = np.array([key in where for key in keys_of(batch.outputs)])
    groups = batch.outputs[has_logits], batch.outputs[~has_logits]
    measurements.unrecorded_logits.update(batch.rows.request[groups[1]].tolist())
    for rows in (group[at : at + _LOGIT_ROWS] for group in groups for at in range(0, len(group), _LOGIT_ROWS)):
        keys, engine, steps = keys_of(rows), None, None
        if recorded and keys[0] in where:
            at = [where[key] for key in keys]
            engine = recorded.read(LOGITS, np.array(at))
            steps = np.array([recorded.logit_steps[row] for row in at]) if recorded.logit_steps else None
        places = [(request, position + 1 - len(workload.requests[request].token_ids)) for request, position in keys]
        reference = logits(rows)
        positions = compare_positions(places, workload.requests, trace.completions, reference, engine)
        if base:
            positions = with_effects(positions, trace.completions, reference[0], base(rows)[0], engine)
        if recorded and steps is not None:
            pairs = zip(positions, steps.tolist(), strict=True)
            positions = [replace(p, slot=recorded.slots.get((step, p.request))) for p, step in pairs]
        compared += positions
        if score_head and engine is not None:
            score_head(rows, engine, steps)
    return compared


def _compare_prompts(measurements: Measurements, trace: Trace, batch: Batch, logits: Logits) -> None:
    for sequence, start in zip(batch.sequences, batch.starts, strict=False):
        reported = trace.completions[sequence.request].prompt_logprobs[: sequence.prompt_length - 1]
        for first in range(0, len(reported), _LOGIT_ROWS):
            at = np.arange(first, min(first + _LOGIT_ROWS, len(reported)))
            tokens = torch.tensor(sequence.tokens)[at + 1, None]
            fp32, same_dtype = (
                side.double().log_softmax(-1).cpu().gather(1, tokens)[:, 0] for side in logits(start + at)
            )
            error = (torch.tensor(reported, dtype=torch.float64)[at] - fp32).abs().nan_to_num(1e4, 1e4)
            pairs = zip(error.tolist(), (same_dtype - fp32).abs().tolist(), strict=True)
            measurements.prompt_errors += [PromptError(sequence.request, *pair) for pair in pairs]
