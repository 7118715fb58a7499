"""Replays the first layers once for each suspect, and projects the engine's error on what the suspect changes."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from llm_parity.checkpoints.layout import Layout
from llm_parity.measure import operands
from llm_parity.measure.alignment import Alignment
from llm_parity.measure.ledger import Ledger, unit_of
from llm_parity.measure.replay import Replay
from llm_parity.measure.spans import RecordedCache, UnknownFormError, runs_in_spans, spans_at
from llm_parity.measure.suspects.dataflow import Dataflow, following
from llm_parity.records.measurements import BlockKind
from llm_parity.records.suspects import Projection, Suspect, SuspectFit
from llm_parity.records.trace import LOGITS, Tap
from llm_parity.reference.models.as_served import known_exactly
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.changed import Change, ChangedPass, applied
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, Pass
from llm_parity.reference.models.streamed import StreamedReference, walk

_LEAST_EFFECT = 0.004
"""In units of the noise floor. No number of rows would show less."""
_PLAIN_SCALE = 6
"""Rounding units. A smaller change of scale is taken out, since a kernel that truncates makes one too."""
_HEAD_ROWS = 32
_LEAST_LAYERS, _MOST_LAYERS = 2, 8
_Step = tuple[str, str, str | None]


@dataclass(frozen=True)
class Hypothesis:
    """A suspect, and how to make the reference follow it."""

    suspect: Suspect
    changes: list[Change] = field(default_factory=list)
    dataflow: Dataflow | None = None
    only_kind: str | None = None


def leading_layers(layout: Layout, config: Any) -> int:
    """Return how many layers it takes to meet each kind of layer. A setting is misread in all of a kind alike."""
    lists = [value for value in vars(config).values() if isinstance(value, list) and len(value) == layout.depth]

    def kind(layer: int) -> str:
        blocks = [kind for name, kind in layout.blocks.items() if layout.layer_of(name) == layer]
        return repr((blocks, layer in layout.mixtures, [values[layer] for values in lists]))

    kinds = [kind(layer) for layer in range(min(layout.depth, _MOST_LAYERS))]
    return min(layout.depth, max(_LEAST_LAYERS, 1 + max(map(kinds.index, kinds))))


@dataclass
class Baseline:
    """One step as the config has it."""

    exact: torch.Tensor
    miss: torch.Tensor
    """The engine's rows, less `exact`."""
    least_floor: np.ndarray | None
    control: torch.Tensor | None = None
    """The same-dtype reference's rows, less `exact`."""
    unit: float = 0.0


class _Projections(Ledger):
    """In each layer the FP32 pass comes first, then the same-dtype pass, then the suspects'."""

    def __init__(self, batch: Batch, alignment: Alignment, spread: float) -> None:
        super().__init__(batch, alignment)
        self._tokens, self._spread = np.concatenate([sequence.tokens for sequence in batch.sequences]), spread
        self._baselines: dict[tuple[PaddedBatch, _Step, int], Baseline] = {}
        self._calls: Counter[tuple[Pass, _Step]] = Counter()
        self.found: dict[Pass, list[Projection]] = {}

    def score(
        self,
        forward_pass: Pass,
        name: str,
        layer: int,
        kind: BlockKind,
        recorded: list[torch.Tensor],
        reference_rows: torch.Tensor,
        least_floor: np.ndarray | None = None,
        scale: torch.Tensor | None = None,
        step: str | None = None,
        spans: tuple[str, ...] = (),
        is_unrelated: bool = False,
        held: np.ndarray | bool = True,
    ) -> None:
        which, rows = (name, kind, step), forward_pass.padded.rows
        if not np.all(held):  # Too few rows are left to tell a direction by.
            return
        self._calls[forward_pass, which] += 1
        key = forward_pass.padded, which, self._calls[forward_pass, which]
        if isinstance(forward_pass, ChangedPass):
            projection = project(which, self._tokens[rows], self._baselines[key], reference_rows, self._spread)
            self.found.setdefault(forward_pass, []).extend(filter(None, [projection]))
        elif forward_pass.side.is_same_dtype:
            baseline = self._baselines[key]
            baseline.control = reference_rows.to(baseline.exact.dtype) - baseline.exact
            baseline.unit = unit_of(forward_pass, name, kind)
        else:
            miss = recorded[0].to(reference_rows.dtype) - reference_rows
            self._baselines[key] = Baseline(reference_rows, miss, self.least_floor(forward_pass, kind, least_floor))

    def add(self, *scores: Any, **options: Any) -> None:
        """Keep no scores: a choice of experts has no direction."""


def project(
    step: _Step, tokens: np.ndarray, baseline: Baseline, suspected: torch.Tensor, spread: float
) -> Projection | None:
    """Return None where the suspect changes nothing here, or where a number is not finite."""
    assert baseline.control is not None
    if suspected.equal(baseline.exact):
        return None
    size = baseline.exact.norm(dim=1, keepdim=True).clamp_min(1e-15)
    effect, error, control = (rows / size for rows in (suspected - baseline.exact, baseline.miss, baseline.control))
    floor, direction = control.norm(dim=1), baseline.exact / size
    if baseline.least_floor is not None:
        floor = floor.maximum(torch.as_tensor(baseline.least_floor).to(floor))
    noise = spread * floor.clamp_min(max(float(floor.median()), baseline.unit))[:, None]
    if torch.linalg.vecdot(effect, direction).abs().median() < _PLAIN_SCALE * baseline.unit:
        without_scale = (
            rows - torch.linalg.vecdot(rows, direction)[:, None] * direction for rows in (effect, error, control)
        )
        effect, error, control = without_scale
    effect, error, control = effect / noise, error / noise, control / noise
    pairs = ((effect, effect), (error, error), (error, effect), (control, effect), (error - effect, error - effect))
    products = [torch.linalg.vecdot(*pair).double().cpu().numpy() for pair in pairs]
    if not np.isfinite(products).all() or products[0].max() < _LEAST_EFFECT**2:
        return None
    return Projection(*step, effect.shape[1], tokens, *products)


class _Observer:
    feeds = True

    def __init__(self, replay: Replay, dataflow: contextlib.AbstractContextManager[None]) -> None:
        self._replay, self._dataflow = replay, dataflow

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.nullcontext() if side.is_same_dtype else self._dataflow, self._replay.watch(side):
            yield


class Bench:
    """Tries suspects on rows that the engine recorded."""

    def __init__(self, variant: StreamedReference, alignment: Alignment, taps: list[Tap], spread: float) -> None:
        self.variant, self.alignment, self._taps, self._spread = variant, alignment, taps, spread
        # Each pass must get the engine's operands, or a wrong one would be put down to whatever suspect took them.
        self._forms = operands.Forms(if_unrelated=operands.AS_IT_IS)

    def rows_of(self, sequence: Sequence, wanted: list[range]) -> Batch:
        """Return a batch with these positions: in spans where the model allows it, and else with all before them."""
        if len(wanted) > 1 and runs_in_spans(self.variant, self._taps):
            cache = RecordedCache(self.alignment, sequence, self._forms, self.variant.fp32.device)
            return spans_at(sequence, wanted, cache)
        return Batch([sequence.span(range(max(positions.stop for positions in wanted)), None)])

    def in_layers(self, hypotheses: list[Hypothesis], batch: Batch, depth: int) -> list[SuspectFit]:
        variant, ledger = self.variant, _Projections(batch, self.alignment, self._spread)
        rounds, passes, owners = known_exactly(variant.fp32, self._taps), list[Pass](), {}
        for padded in variant.padded_batches(batch):
            passes += [Pass(side, padded, True, rounds) for side in variant.sides]
            for number, hypothesis in enumerate(hypotheses):
                changed = ChangedPass(variant.fp32, padded, rounds, hypothesis.changes)
                owners[changed] = number
                passes.append(changed)
        flows: dict[Pass, Dataflow] = {p: flow for p, at in owners.items() if (flow := hypotheses[at].dataflow)}
        replay = Replay(variant.layout, self._taps, ledger, self._forms)
        try:
            walk([variant], passes, _Observer(replay, following(variant.fp32, flows, ledger)), depth - 1)
        except UnknownFormError:
            return [SuspectFit(hypothesis.suspect) for hypothesis in hypotheses]
        failed = {number for changed, number in owners.items() if changed.has_failed}
        fits = [SuspectFit(hypothesis.suspect) for hypothesis in hypotheses]
        for changed, number in owners.items():
            only = hypotheses[number].only_kind
            found = [] if number in failed else ledger.found.get(changed, [])
            fits[number].projections.extend(projection for projection in found if only in (None, projection.kind))
        return [replace(fit, projections=joined(fit.projections)) for fit in fits]

    def in_head(self, hypotheses: list[Hypothesis], batch: Batch) -> list[SuspectFit]:
        """Try them on all that the model does after its final norm."""
        variant, recorded = self.variant, self.alignment.ranks[0]
        layout, fits = variant.layout, [SuspectFit(hypothesis.suspect) for hypothesis in hypotheses]
        places = zip(batch.rows.request.tolist(), batch.rows.position.tolist(), strict=True)
        logit_rows = {row: recorded.logit_places[at] for row, at in enumerate(places) if at in recorded.logit_places}
        if not (fits and logit_rows and LOGITS in recorded.taps and Tap(layout.final_norm or "") in self._taps):
            return fits
        rows = np.array(list(logit_rows)[:_HEAD_ROWS])
        hidden = recorded.read(Tap(layout.final_norm or "").key, self.alignment.rows(batch)[rows])
        if hidden.shape[1] != variant.fp32.slots[f"{layout.head}.weight"].shape[1]:
            return fits
        engine = recorded.read(LOGITS, np.array([logit_rows[row] for row in rows]))

        def logits(side: LayerwiseModel) -> torch.Tensor:
            return variant.logits(side, hidden)[:, : engine.shape[1]].to(variant.fp32.dtype)

        exact, rounded = map(logits, variant.sides)
        miss = engine[:, : exact.shape[1]].to(exact) - exact
        baseline = Baseline(exact, miss, None, rounded - exact, variant.sides[1].unit(layout.head))
        for hypothesis, fit in zip(hypotheses, fits, strict=True):
            with contextlib.suppress(Exception), applied(hypothesis.changes):  # The model may refuse the value.
                projection = project((layout.head, "head", None), rows, baseline, logits(variant.fp32), self._spread)
                fit.projections.extend(filter(None, [projection]))
        return fits


def joined(projections: list[Projection]) -> list[Projection]:
    """Return one projection for each step, with the rows of all."""
    groups: dict[_Step, list[Projection]] = {}
    for projection in projections:
        groups.setdefault((projection.name, projection.kind, projection.step), []).append(projection)
    arrays = ("token", "effect", "error", "along", "control", "residual")
    return [
        replace(group[0], **{name: np.concatenate([getattr(part, name) for part in group]) for name in arrays})
        for group in groups.values()
    ]
