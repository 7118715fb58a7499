"""Boils measurements down to what a report shows."""

from itertools import groupby

import numpy as np

from llm_parity.checkpoints.layout import Layout
from llm_parity.checks.block_scores import Scored, score_blocks
from llm_parity.checks.limits import Limits
from llm_parity.checks.stages import score_stages
from llm_parity.checks.tokens import faulty_positions, noise_at
from llm_parity.measure.captures import Measured
from llm_parity.records.evidence import (
    BlockSummary,
    Choice,
    ErrorMap,
    Evidence,
    LayerLogits,
    Parting,
    QuantisationCost,
    Text,
    Thumbnail,
)
from llm_parity.records.measurements import Position, Top
from llm_parity.records.workload import Workload
from llm_parity.reference.images import decoded
from llm_parity.reference.models.reference import Reference
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.system import pictures

_MAP_COLUMNS, _MOST_TEXTS, _MOST_CHOICES, _MOST_TOKENS = 64, 12, 12, 256
_MOST_LOSSES = 5
_THUMBNAIL = 96
_RUNS, _STUDENTS_T = 16, 2.131  # For 95%.
_CONTINUATION, _CONTINUATION_SECONDS = 6, 10


def _short(value: float) -> float:
    return float(f"{np.nan_to_num(value, nan=1e30, posinf=1e30, neginf=-1e30):.3g}")  # JSON has only numbers.


def gather(measured: Measured, tokenizer: ReferenceTokenizer, limits: Limits) -> Evidence:
    scored = score_blocks(measured.numbers.blocks, limits)
    return Evidence(
        block_limit=limits.block if scored else None,
        row_limit=limits.row if scored else None,
        blocks=block_summaries(scored, measured.layout),
        tower=block_summaries(score_stages(measured.images.blocks if measured.images else [], limits), measured.layout),
        images=_thumbnails(measured.workload),
        layer_logits=tuple(
            LayerLogits(kl=_short(depth.kl), floor=_short(depth.kl_floor), agreement=_short(depth.agreement))
            for depth in measured.numbers.depths
        ),
        error_map=_error_map(scored),
        texts=_texts(measured, tokenizer, limits),
        quantisation=_cost(measured),
    )


def _thumbnails(workload: Workload) -> tuple[Thumbnail, ...]:
    urls = [(at, url) for at, request in enumerate(workload.requests) if request.chat for url in request.chat.images]
    thumbnails = []
    for request, url in urls[:_MOST_TEXTS]:
        image = decoded(url)
        size = image.size
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        thumbnails.append(Thumbnail(request=request, size=size, png=pictures.url_of(image).partition(",")[2]))
    return tuple(thumbnails)


def block_summaries(scored: list[Scored], layout: Layout | None) -> tuple[BlockSummary, ...]:
    summaries = []
    for name in dict.fromkeys(item.block.name for item in scored):
        items = [item for item in scored if item.block.name == name]
        scores = {
            phase: max(
                (
                    _short(scored_phase.score)
                    for item in items
                    for scored_phase in item.phases
                    if scored_phase.name == phase
                ),
                default=None,
            )
            for phase in ("prefill", "decode")
        }
        worst, faulty = max(float(item.rows.max()) for item in items), any(item.is_faulty for item in items)
        phases = [phase for item in items for phase in item.pooled] or [
            phase for item in items for phase in item.phases
        ]
        limit = round(max(phases, key=lambda phase: phase.score).limit, 1)
        kind = (layout.blocks | layout.stages).get(name) if layout else None
        summaries.append(
            BlockSummary(name=name, worst_row=_short(worst), faulty=faulty, limit=limit, kind=kind, **scores)
        )
    return tuple(summaries)


def _error_map(scored: list[Scored]) -> ErrorMap | None:
    inner = [item for item in scored if item.block.kind not in ("embedding", "rotary", "head")]
    depth = 1 + max(
        (item.block.layer for item in inner if item.block.kind in ("attention", "mlp", "mixer", "layer")), default=-1
    )
    if not depth:
        return None
    positions = inner[0].block.rows.position
    width = -(-(int(positions.max()) + 1) // _MAP_COLUMNS)
    grid = np.zeros((depth, int(positions.max()) // width + 1))
    for item in inner:
        np.maximum.at(grid[min(item.block.layer, depth - 1)], item.block.rows.position // width, item.rows)
    starts = range(0, grid.shape[1] * width, width)
    columns = tuple(f"{start}–{start + width - 1}" if width > 1 else str(start) for start in starts)
    return ErrorMap(columns=columns, scores=tuple(tuple(float(f"{v:.2g}") for v in row) for row in grid.tolist()))


def _texts(measured: Measured, tokenizer: ReferenceTokenizer, limits: Limits) -> tuple[Text, ...]:
    noise = noise_at(measured.numbers)
    faults = {(position.request, position.index) for position in faulty_positions(measured.numbers, limits)}
    groups = {request: list(group) for request, group in groupby(measured.numbers.positions, lambda p: p.request)}
    failing = {request for request, _ in faults}
    texts = []
    for request in sorted(sorted(groups, key=lambda request: request not in failing)[:_MOST_TEXTS]):
        prompt, positions = list(measured.workload.requests[request].token_ids), groups[request][:_MOST_TOKENS]

        def shown(top: Top, before: list[int] = prompt) -> tuple[tuple[str, float], ...]:
            return tuple((tokenizer.decode_after(before, [token]), _short(value)) for token, value in top[:3])

        differing = [position for position in positions if position.margin > 0 or (request, position.index) in faults]
        choices = [
            Choice(
                index=position.index,
                kind="fault" if (request, position.index) in faults else "sampled" if position.draw else "near-tie",
                margin=_short(position.margin),
                noise=_short(noise(position)),
                engine_top=shown(position.engine_top) if at < _MOST_CHOICES else (),
                truth_top=shown(position.truth_top if at < _MOST_CHOICES else position.truth_top[:1]),
            )
            for at, position in enumerate(differing)
        ]
        tokens = _pieces(prompt, [position.token for position in positions], tokenizer)
        texts.append(
            Text(request=request, prompt=tokenizer.decode(prompt[-24:]), tokens=tokens, choices=tuple(choices))
        )
    return tuple(texts)


def _pieces(prompt: list[int], tokens: list[int], tokenizer: ReferenceTokenizer) -> tuple[str, ...]:
    """Return each token's text. A character that is split over tokens is shown on the last of them."""
    pieces, start = [], 0
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode_after(prompt + tokens[:start], tokens[start:end])
        waits = text.endswith("\ufffd") and end - start < 4 and end < len(tokens)
        pieces.append("" if waits else text)
        start = start if waits else end
    return tuple(pieces)


def _cost(measured: Measured) -> QuantisationCost | None:
    cost = measured.cost
    if cost is None or not measured.unquantised_source:
        return None
    figures = {"kl": _estimate(cost.kl).clip(0), "agreement": _estimate(cost.agrees).clip(0, 1)}
    if cost.surprise is not None:
        figures["perplexity_change"] = np.expm1(_estimate(cost.surprise).clip(max=60))
    worst = sorted(cost.losses, key=cost.losses.__getitem__, reverse=True)[:_MOST_LOSSES]
    has_intervals = len(cost.kl) >= _RUNS * 2
    return QuantisationCost(
        against=measured.unquantised_source,
        tokens=len(cost.kl),
        intervals={name: (_short(low), _short(high)) for name, (_, low, high) in figures.items() if has_intervals},
        losses={name: _short(cost.losses[name]) for name in worst},
        **{name: _short(values[0]) for name, values in figures.items()},
    )


def _estimate(values: np.ndarray) -> np.ndarray:
    """Return the mean and its interval. Neighbouring tokens are alike, so the spread is that of long runs' means."""
    means = [run.mean() for run in np.array_split(values, min(_RUNS, len(values)))]
    reach = _STUDENTS_T * np.std(means) / (_RUNS - 1) ** 0.5
    return values.mean() + np.array([0, -reach, reach])


def parting(
    measured: Measured, tokenizer: ReferenceTokenizer, reference: Reference, limits: Limits, failing: list[int]
) -> Parting | None:
    """Return where the engine's text leaves the reference's, and how each goes on."""
    faults = faulty_positions(measured.numbers, limits)
    firsts: dict[int, Position] = {}
    for position in measured.numbers.positions:
        is_of_the_failure = position.request in failing or not position.finite  # Healthy texts part too, at near-ties.
        if is_of_the_failure and position.margin > 0 and (not position.draw or position in faults):
            firsts.setdefault(position.request, position)
    if not firsts:
        return None
    position = max(firsts.values(), key=lambda first: first.margin)
    request, generated = (
        measured.workload.requests[position.request],
        measured.trace.completions[position.request].token_ids,
    )
    shared, preferred = [*request.token_ids, *generated[: position.index]], position.truth_top[0][0]
    rest = reference.continuation(
        [*shared, preferred], request.adapter, _CONTINUATION - 1, _CONTINUATION_SECONDS, request.chat
    )
    return Parting(
        request=position.request,
        shared=tokenizer.decode(shared[-12:]),
        engine=tokenizer.decode_after(shared, generated[position.index :][:_CONTINUATION]),
        reference=tokenizer.decode_after(shared, [preferred, *rest]),
        near_tie=position.finite and position not in faults,
    )
