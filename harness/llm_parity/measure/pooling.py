"""Measures a capture of an embedder, a reranker or a classifier."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from llm_parity.errors import SetupError, describe
from llm_parity.measure.floors import floor_spread, set_aside_unjudged, widen_floors
from llm_parity.measure.ledger import joined_blocks
from llm_parity.measure.stages import StageReplay
from llm_parity.measure.weight_audit import audit_weights
from llm_parity.records import internals as stored_internals
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.measurements import Measurements
from llm_parity.records.pooling import Pooled, PoolingRequest
from llm_parity.records.trace import TOKEN_TYPES, RankTrace, Tap, ranks_in
from llm_parity.reference.models.arithmetic import rounding_unit
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.wrapping import wrapped
from llm_parity.reference.pooling import PoolingModel, PoolingRun

Runs = tuple[PoolingRun, PoolingRun]
"""The FP32 reference's, and the same-dtype reference's."""


@dataclass(frozen=True)
class PooledText:
    request: PoolingRequest
    engine: Pooled
    free: Runs
    fed: Runs | None = None
    """On the engine's own hidden states."""
    token_types: list[int] | None = None
    """The engine's, where its rows were recorded."""


@dataclass
class PoolingMeasurements:
    numbers: Measurements
    spread: float
    prompt: str
    """What sentence-transformers puts before each text."""
    is_pooling_stated: bool
    ranks: list[RankTrace]
    texts: list[PooledText] = field(default_factory=list)


def measure_pooling(capture: Capture, answers: Answers, reference: Reference) -> PoolingMeasurements:
    requests = capture.workload.pooling if capture.workload else ()
    if len(answers.pooled) != len(requests):
        raise SetupError(f"The engine answered {len(answers.pooled)} of {len(requests)} texts. Run it again.")
    try:
        ranks, internals = ranks_in(capture.folder), stored_internals.load(capture.folder)
    except Exception as error:
        raise SetupError(f"What the probes wrote cannot be read ({describe(error, 200)}). Run it again.") from None
    variant, spec = reference.variant(None), reference.spec
    if not isinstance(variant, StreamedReference):
        raise SetupError("The harness cannot decode this model's weights, so there is no reference for it.")
    numbers = Measurements(unit=rounding_unit(getattr(torch, spec.dtype)))
    with computing():
        if internals and internals.weights:
            numbers.weights = audit_weights(internals.weights, variant.sides[1])
        models = [PoolingModel(spec.model, side, spec.trust_remote_code) for side in variant.sides]
        measured = PoolingMeasurements(
            numbers, floor_spread(spec), models[0].prompt, models[0].is_pooling_stated, ranks
        )
        with _with_weights(variant):
            for number, (request, answer) in enumerate(zip(requests, answers.pooled, strict=True)):
                fp32, rounded = (model.run(request, with_omissions=not answers.plan.taps) for model in models)
                text = PooledText(request, answer, (fp32, rounded))
                if answers.plan.taps:
                    text = _replayed(number, text, variant, models, answers.plan.taps, measured)
                measured.texts.append(text)
    numbers.blocks = joined_blocks(numbers.blocks)
    set_aside_unjudged(numbers, spec.dtype)
    widen_floors(numbers, measured.spread)
    return measured


@contextlib.contextmanager
def _with_weights(variant: StreamedReference) -> Iterator[None]:
    """Hold all layers where there is room. Otherwise each is read as a pass comes to it."""
    values = sum(slot.shape.numel() for slots in variant.fp32.streamed.values() for slot in slots)
    fits = variant.fp32.device.type == "cpu" and 16 * values < psutil.virtual_memory().available

    def reading(index: int, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        with variant.layer(index):
            return forward(*args, **options)

    with contextlib.ExitStack() as stack:
        for index in range(variant.layout.depth):
            if fits:
                stack.enter_context(variant.layer(index))
            for side in () if fits else variant.sides:
                stack.enter_context(wrapped(side.module(variant.layout.layer(index)), partial(reading, index)))
        yield


def rows_of(rank: RankTrace, request: int) -> np.ndarray:
    """Return where a request's rows are, in the order of its tokens."""
    rows = np.flatnonzero(rank.rows[:, 0] == request)
    return rows[np.argsort(rank.rows[rows, 1], kind="stable")]


def _replayed(
    number: int,
    text: PooledText,
    variant: StreamedReference,
    models: list[PoolingModel],
    taps: tuple[Tap, ...],
    measured: PoolingMeasurements,
) -> PooledText:
    numbers, rank = measured.numbers, next(iter(measured.ranks), None)
    if rank is None or rank.problem or any(tap.key not in rank.taps for tap in taps):
        numbers.trace_problem = (rank and rank.problem) or "a probe did not get one row for each token"
        return text
    rows = rows_of(rank, number)
    if rank.rows[rows, 3].tolist() != text.free[0].token_ids:
        numbers.unreplayed.append(number)
        return text

    def engine_rows(stage: str, done: int, shape: torch.Size) -> torch.Tensor | None:
        return None if done else rank.read(Tap(stage).key, rows)

    replay, runs = StageReplay(number, (tap.module for tap in taps), engine_rows), []
    for side, model in zip(variant.sides, models, strict=True):
        with replay.watch(side):
            runs.append(model.run(text.request))
    numbers.blocks += replay.blocks
    numbers.unreached_taps = sorted(
        {tap.module for tap in taps} - {block.step or block.name for block in replay.blocks}
    )
    types = rank.read(TOKEN_TYPES.key, rows)[:, 0].long().tolist() if TOKEN_TYPES.key in rank.taps else None
    return replace(text, fed=(runs[0], runs[1]), token_types=types)
