"""Replays a long sequence in spans. They attend to the engine's own keys and values, so the other rows need no run."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from llm_parity.checkpoints.context import named_lengths
from llm_parity.measure import operands
from llm_parity.measure.alignment import Alignment
from llm_parity.records.trace import Tap
from llm_parity.reference.models.batch import MOST_ROWS, Batch, Sequence
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.taps import watching_operands

Value = TypeVar("Value")
_AT_THE_ENDS = 64
_BEFORE_AN_EDGE, _AFTER_AN_EDGE = 8, 40
_MOST_CHUNKS = 4
_RANDOM_SPANS, _RANDOM_ROWS = 6, 32
_MOST_QUERIES = 256
_TRIAL_ROWS = 12
_SAME = 1e-3
_runs_in_spans: WeakKeyDictionary[StreamedReference, bool] = WeakKeyDictionary()


class UnknownFormError(Exception):
    """The engine lays its keys or values out in a way that the reference cannot attend to."""


class RecordedCache:
    """The keys and values that the engine computed for one sequence."""

    def __init__(self, alignment: Alignment, sequence: Sequence, forms: operands.Forms, device: torch.device) -> None:
        self._ranks, self._rows = alignment.ranks, alignment.rows(Batch([sequence]))
        self._forms, self._device = forms, device
        self._last_read: dict[str, tuple[Tap, torch.Tensor]] = {}

    def __call__(self, tap: Tap, like: torch.Tensor) -> torch.Tensor:
        if self._last_read.get(tap.part, (None,))[0] != tap:
            shares = [rank.read(tap.key, self._rows).to(self._device) for rank in self._ranks]
            pair, form = operands.comparable(tap, shares, like), self._forms.get(tap)
            if pair is None or form is None:
                raise UnknownFormError
            self._last_read[tap.part] = tap, form.apply(pair[0])
        return self._last_read[tap.part][1]


def in_spans_if_long(
    variant: StreamedReference,
    batch: Batch,
    alignment: Alignment,
    taps: list[Tap],
    replay: Callable[[Batch, operands.Forms], Value],
) -> Value:
    """Call `replay` with a sample of a long sequence's rows, and with all rows of any other batch."""
    if batch.starts[-1] > MOST_ROWS and not batch.sequences[0].chat and runs_in_spans(variant, taps):
        (sequence,), forms = batch.sequences, operands.Forms()
        edges = list(named_lengths(variant.fp32.config.to_dict()).values())
        edges += chunk_starts(sequence, alignment)[:_MOST_CHUNKS]
        cache = RecordedCache(alignment, sequence, forms, variant.fp32.device)
        with contextlib.suppress(UnknownFormError):
            return replay(spans_at(sequence, _sample(sequence, edges), cache), forms)
    return replay(batch, operands.Forms())


def spans_at(sequence: Sequence, wanted: list[range], cache: RecordedCache) -> Batch:
    """Return the spans that hold these positions. Position 0 must be among them: it shows the operands' forms."""
    positions = np.intersect1d(np.concatenate(wanted), sequence.positions).astype(int)
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    parts = [run[start : start + _MOST_QUERIES] for run in runs for start in range(0, len(run), _MOST_QUERIES)]
    return Batch([sequence.span(range(int(part[0]), int(part[-1]) + 1), cache) for part in parts])


def _sample(sequence: Sequence, edges: list[int]) -> list[range]:
    """Return the first rows, the last and all decode rows, those around each edge, and some at random."""
    length = len(sequence.tokens)
    starts = random.Random(length).sample(range(length), _RANDOM_SPANS)
    return [
        range(_AT_THE_ENDS),
        range(sequence.prompt_length - _AT_THE_ENDS, length),
        *(range(edge - _BEFORE_AN_EDGE, edge + _AFTER_AN_EDGE) for edge in edges),
        *(range(start, start + _RANDOM_ROWS) for start in starts),
    ]


def chunk_starts(sequence: Sequence, alignment: Alignment) -> list[int]:
    """Return where the steps began that went on with this prompt."""
    steps = alignment.ranks[0].steps
    starts = [start for step in steps for request, start, _ in step if request == sequence.request]
    return [start for start in starts if 0 < start < sequence.prompt_length]


def runs_in_spans(variant: StreamedReference, taps: list[Tap]) -> bool:
    """Return whether keys and values are all that a row needs of the earlier ones, and the trace has them."""
    layout = variant.layout
    needed = {Tap(block, part) for block in layout.attention_blocks for part in ("keys", "values")}
    if "mixer" in layout.blocks.values() or variant.rope_follows_length or variant.fp32.caches or needed - set(taps):
        return False
    if variant not in _runs_in_spans:
        _runs_in_spans[variant] = _span_equals_whole(variant)
    return _runs_in_spans[variant]


class _OwnCache:
    """Keeps the reference's own keys and values."""

    feeds = False

    def __init__(self) -> None:
        self._rows: dict[Tap, torch.Tensor] = {}

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in side.layout.attention_blocks:
                stack.enter_context(watching_operands(side, block, self._see))
            yield

    def _see(self, forward_pass: Pass, tap: Tap, rows: torch.Tensor) -> None:
        if not forward_pass.padded.first_position:
            self._rows[tap] = rows

    def __call__(self, tap: Tap, like: torch.Tensor) -> torch.Tensor:
        return self._rows[tap]


def _span_equals_whole(variant: StreamedReference) -> bool:
    """Try it on the reference alone, since a model may use its cache in any way."""
    whole, cache = Sequence(0, list(range(1, _TRIAL_ROWS + 1)), _TRIAL_ROWS), _OwnCache()
    batch = Batch([whole, whole.span(range(_TRIAL_ROWS // 2, _TRIAL_ROWS), cache)])
    try:
        of_whole, of_span = variant.run(batch, cache, same_dtype=False)(batch.outputs)[0]
    except Exception:  # It asks more of its cache than positions.
        return False
    return bool((of_span - of_whole).norm() <= _SAME * of_whole.norm())
