"""From an engine's trace to measurements: the reference is teacher-forced on the engine's tokens."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from llm_parity.records.case import Workload
from llm_parity.records.coverage import Gap
from llm_parity.records.internals import Internals
from llm_parity.records.measurements import Block, Measurements, Rows
from llm_parity.records.trace import LOGITS, Tap, Trace
from llm_parity.reference.comparing.alignment import Alignment, skipped_blocks
from llm_parity.reference.comparing.lens import Lens
from llm_parity.reference.comparing.positions import compare_positions
from llm_parity.reference.comparing.replay import Replay
from llm_parity.reference.comparing.scoring import kl_divergence, log_probabilities
from llm_parity.reference.comparing.weight_audit import audit_weights
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.batch import Batch, sequences_of
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import Logits, Observer, StreamedReference

_LOGIT_ROWS = 64


def measure(
    reference: Reference,
    workload: Workload,
    trace: Trace,
    taps: list[Tap] | None = None,
    internals: Internals | None = None,
    unquantised: Reference | None = None,
    only: list[int] | None = None,
    lens: bool = True,
) -> Measurements:
    found = Measurements(unit=arithmetic.rounding_unit(getattr(torch, reference.spec.dtype)))
    sequences = [s for s in sequences_of(workload, trace.completions) if only is None or s.request in only]
    alignment = Alignment(trace.ranks, taps, workload, sequences) if taps else None
    traced = [sequence for sequence in sequences if alignment and alignment.covers(sequence)]
    rest = [sequence for sequence in sequences if not (alignment and alignment.covers(sequence))]
    if alignment:
        found.trace_problem, found.unreplayed = alignment.problem, [sequence.request for sequence in rest]
    if taps and reference.spec.family:
        found.skipped_blocks = skipped_blocks(trace.ranks, taps, reference.spec.family)
    found.free_routing = bool(rest) and reference.spec.model.has_experts
    rotary = internals.rotary if internals else []
    with computing():
        for group in (traced, rest):
            for adapter, batch in reference.batches(workload, group):
                variant, replay, lenses = reference.variant(adapter), None, []
                if alignment and group is traced and isinstance(variant, StreamedReference):
                    replay = Replay(variant.family, batch, alignment, rotary)
                    lenses = [Lens(batch, replay)] if lens and not found.depths else []
                observers: list[Observer] = [replay, *lenses] if replay else []
                logits = variant.run(batch, observers)
                original = unquantised.variant(adapter).run(batch) if unquantised else None
                _compare_logits(found, workload, trace, batch, logits, replay, original)
                _compare_prompts(found, trace, batch, logits)
                found.blocks += replay.blocks if replay else []
                found.depths += [depth for one in lenses for depth in one.depths]
        # With the adapter in place, since it may bring tensors that replace the base's.
        adapted = reference.variant(min(workload.adapters, default=None))
        if internals and internals.weights and isinstance(adapted, StreamedReference):
            found.weights = audit_weights(internals.weights, adapted.sides[1])
    found.blocks = _joined(found.blocks)
    found.positions.sort(key=lambda position: (position.request, position.index))
    spec = reference.spec
    _set_aside_unjudged(found, spec.dtype)
    if not any(map(spec.engine_weights.quantisation, spec.model.expected)):  # Quantised kernels round in 16 bits.
        _widen_floors(found, arithmetic.order_spread(getattr(torch, spec.dtype)))
    return found


def _set_aside_unjudged(found: Measurements, dtype: str) -> None:
    """Where the reference gives no number, a finite one of the engine's can be neither right nor wrong."""
    ill = [p for p in found.positions if p.finite and not (p.truth_finite and p.twin_finite)]
    of_all = f"at {len(ill)} of {len(found.positions)} positions"
    if any(not position.truth_finite for position in ill):
        reason, way_out = f"the reference's logits are not finite {of_all}", "Look for NaN in the checkpoint."
    else:
        reason = f"transformers overflows in {dtype} {of_all}, so there is no noise floor"
        way_out = "Use --dtype bfloat16 or float32."
    if ill:
        found.gaps += [Gap(check=check, reason=reason, way_out=way_out) for check in ("tokens", "logits", "gibberish")]
    found.positions = [p for p in found.positions if not p.finite or (p.truth_finite and p.twin_finite)]

    unjudged = {
        "layers": [block.name for block in found.blocks if np.isinf(block.floor).any()],
        "layer-logits": [depth.name for depth in found.depths if math.isnan(depth.error_floor)],
        "weights": [weight.name for weight in found.weights if math.isnan(weight.error)],
        "logits": ["the prompt" for _, floor in found.prompt_errors if not math.isfinite(floor)],
    }
    for check, names in unjudged.items():
        if names:
            found.gaps.append(Gap(check=check, reason=f"the reference is not finite in {names[0]}", way_out=way_out))
    found.depths = [depth for depth in found.depths if not math.isnan(depth.error_floor)]
    found.weights = [weight for weight in found.weights if not math.isnan(weight.error)]
    found.prompt_errors = [pair for pair in found.prompt_errors if math.isfinite(pair[1])]


def _widen_floors(found: Measurements, by: float) -> None:
    found.blocks = [replace(block, floor=block.floor * by) for block in found.blocks]
    found.positions = [replace(p, error_floor=p.error_floor * by, kl_floor=p.kl_floor * by**2) for p in found.positions]
    found.depths = [replace(d, error_floor=d.error_floor * by, kl_floor=d.kl_floor * by**2) for d in found.depths]
    found.weights = [replace(weight, floor=weight.floor * by) for weight in found.weights]
    found.prompt_errors = [(error, floor * by) for error, floor in found.prompt_errors]


def _compare_logits(
    found: Measurements,
    workload: Workload,
    trace: Trace,
    batch: Batch,
    logits: Logits,
    replay: Replay | None,
    original: Logits | None,
) -> None:
    recorded = trace.ranks[0] if trace.ranks and LOGITS in trace.ranks[0].taps else None
    where = {tuple(key): row for row, key in enumerate(recorded.logit_rows.tolist())} if recorded else {}
    for start in range(0, len(batch.outputs), _LOGIT_ROWS):
        rows = batch.outputs[start : start + _LOGIT_ROWS]
        keys = list(zip(batch.rows.request[rows].tolist(), batch.rows.position[rows].tolist(), strict=True))
        engine = None
        if recorded and all(key in where for key in keys):
            engine = recorded.read(LOGITS, np.array([where[key] for key in keys]))
        else:
            found.unrecorded_logits += len(rows)
        places = [(request, position + 1 - len(workload.requests[request].token_ids)) for request, position in keys]
        reference = logits(rows)
        found.positions += compare_positions(places, workload.requests, trace.completions, reference, engine)
        if replay and engine is not None:
            replay.score_head(rows, engine, batch.rows)
        if original:
            before = original(rows)[0].log_softmax(-1)
            after = log_probabilities(reference[0], before)
            same = before.argmax(1) == after.argmax(1)
            found.cost += zip(kl_divergence(before, after).tolist(), same.tolist(), strict=True)


def _compare_prompts(found: Measurements, trace: Trace, batch: Batch, logits: Logits) -> None:
    for sequence, start in zip(batch.sequences, batch.starts, strict=False):
        given = trace.completions[sequence.request].prompt_logprobs[: sequence.prompt_length - 1]
        for first in range(0, len(given), _LOGIT_ROWS):
            at = np.arange(first, min(first + _LOGIT_ROWS, len(given)))
            tokens = torch.tensor(sequence.tokens)[at + 1, None]
            truth, twin = (side.double().log_softmax(-1).cpu().gather(1, tokens)[:, 0] for side in logits(start + at))
            error = (torch.tensor(given, dtype=torch.float64)[at] - truth).abs().nan_to_num(1e4, 1e4)
            found.prompt_errors += zip(error.tolist(), (twin - truth).abs().tolist(), strict=True)


def _joined(blocks: list[Block]) -> list[Block]:
    """One block for each module, with the rows of every batch."""
    groups: dict[tuple[str, str], list[Block]] = defaultdict(list)
    for block in blocks:
        groups[block.name, block.kind].append(block)

    def join(items: list[object], field: str) -> np.ndarray:
        return np.concatenate([getattr(item, field) for item in items])

    return [
        replace(
            group[0],
            rows=Rows(*(join([block.rows for block in group], field) for field in ("request", "position", "decode"))),
            error=join([*group], "error"),
            floor=join([*group], "floor"),
            gain=join([*group], "gain"),
            rank=max(group, key=lambda block: block.error.mean()).rank,
        )
        for group in groups.values()
    ]
