"""Tries the cheap suspects in every case, on no more rows than it takes to settle each."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from llm_parity.measure.spans import chunk_starts
from llm_parity.measure.suspects import candidates
from llm_parity.measure.suspects.candidates import Misreading
from llm_parity.measure.suspects.dataflow import DATAFLOW_SUSPECTS
from llm_parity.measure.suspects.projecting import Bench, Hypothesis, joined, leading_layers
from llm_parity.records.suspects import Suspect, SuspectFit, slope_of
from llm_parity.reference.models.batch import MOST_ROWS, Batch, Sequence
from llm_parity.reference.models.changed import Change, ConfigChanges
from llm_parity.reference.models.streamed import StreamedReference

_FIRST_ROWS, _OF_A_SEQUENCE = 96, 48
_LAST_ROWS = 192
_LONGEST_WHOLE = 4 * MOST_ROWS + 512
_MORE_LAYERS = 4
_MOST_CHUNKS = 10
_PRECISE = 0.05
"""A standard error of the slope beyond which more rows change no judgement."""
_USEFUL = 0.25


@dataclass
class _Known:
    finder: ConfigChanges
    changes: dict[Suspect, list[Change] | None]


_known: WeakKeyDictionary[StreamedReference, _Known] = WeakKeyDictionary()


def hypotheses_for(variant: StreamedReference, misreadings: list[Misreading]) -> list[Hypothesis]:
    """Return those that the model can follow. Each costs a model without weights, and so is kept for the next case."""
    if variant not in _known:
        _known[variant] = _Known(ConfigChanges(variant.fp32, _most_layers(variant)), {})
    known, hypotheses = _known[variant], []
    for misreading in misreadings:
        if misreading.suspect not in known.changes:
            known.changes[misreading.suspect] = known.finder.of(misreading.path, misreading.value)
        if changes := known.changes[misreading.suspect]:
            hypotheses.append(Hypothesis(misreading.suspect, changes, only_kind=misreading.only_kind))
    return hypotheses


def _most_layers(variant: StreamedReference) -> int:
    return max(leading_layers(variant.layout, variant.fp32.config), min(variant.layout.depth, _MORE_LAYERS))


def try_routine_suspects(bench: Bench, sequences: list[Sequence]) -> list[SuspectFit]:
    """Try all on a few rows. Those that are still open get the end of the longest sequence, and then more rows."""
    variant, longest = bench.variant, max(sequences, key=lambda sequence: len(sequence.tokens))
    misreadings = list(candidates.routine(variant.fp32.config, len(longest.tokens)))
    of_length = {misreading.suspect for misreading in misreadings if misreading.needs_length}
    hypotheses, depth = hypotheses_for(variant, misreadings), leading_layers(variant.layout, variant.fp32.config)
    fits = {hypothesis.suspect: SuspectFit(hypothesis.suspect) for hypothesis in hypotheses}

    def run(chosen: list[Hypothesis], batch: Batch, layers: int) -> None:
        for fit in bench.in_layers(chosen, batch, layers) if chosen and batch.sequences else ():
            fits[fit.suspect] = SuspectFit(fit.suspect, joined([*fits[fit.suspect].projections, *fit.projections]))

    first = Batch(list(_starts(sequences, _OF_A_SEQUENCE, _FIRST_ROWS)))
    run([hypothesis for hypothesis in hypotheses if hypothesis.suspect not in of_length], first, depth)
    idle = [h for h in hypotheses if not fits[h.suspect].projections and h.suspect not in of_length]
    fits |= {fit.suspect: fit for fit in bench.in_head(idle, Batch(sequences))}

    def still_open() -> list[Hypothesis]:
        return [h for h in hypotheses if h not in idle and _is_open(fits[h.suspect])]

    if still_open():
        length = len(longest.tokens)
        last = bench.rows_of(longest, [range(1), range(max(0, length - _LAST_ROWS), length)])
        if last.starts[-1] <= _LONGEST_WHOLE:
            run(still_open(), last, depth)
    more = Batch(list(_starts(sequences, MOST_ROWS // 4, MOST_ROWS)))
    gain = (_FIRST_ROWS * depth / (more.starts[-1] * _most_layers(variant))) ** 0.5
    hopeful = [h for h in still_open() if slope_of(fits[h.suspect].projections).standard_error * gain < _USEFUL]
    for hypothesis in hopeful:
        if hypothesis.suspect not in of_length:  # The rows that it has had are among the next.
            fits[hypothesis.suspect] = SuspectFit(hypothesis.suspect)
    run([hypothesis for hypothesis in hopeful if hypothesis.suspect not in of_length], more, _most_layers(variant))
    return [fit for fit in (*fits.values(), *_try_lost_state(bench, sequences)) if fit.projections]


def _try_lost_state(bench: Bench, sequences: list[Sequence]) -> list[SuspectFit]:
    """A state that fades quickly shows in few rows, and in those hardly above rounding."""
    if "mixer" not in bench.variant.layout.blocks.values():
        return []
    chunked = [(starts, sequence) for sequence in sequences if (starts := chunk_starts(sequence, bench.alignment))]
    starts, sequence = min(chunked, key=lambda pair: pair[0], default=([MOST_ROWS], sequences[0]))
    if starts[0] >= MOST_ROWS:
        return []
    hypothesis = Hypothesis(DATAFLOW_SUSPECTS["forgets-recurrent-state"], dataflow="forgets-recurrent-state")
    batch = Batch([sequence.span(range(min(starts[:_MOST_CHUNKS][-1] + _OF_A_SEQUENCE, MOST_ROWS)), None)])
    return bench.in_layers([hypothesis], batch, _most_layers(bench.variant))


def _starts(sequences: list[Sequence], of_each: int, in_all: int) -> Iterator[Sequence]:
    for sequence in sequences:
        if in_all > 0:
            start = sequence.span(range(min(of_each, in_all)), None)
            in_all -= len(start.tokens)
            yield start


def _is_open(fit: SuspectFit) -> bool:
    slope = slope_of(fit.projections)
    return slope.standard_error > _PRECISE and abs(slope.value) + 4 * slope.standard_error > 0.5
