"""Judges a copy whose weights were moved on purpose, by what each block computes.

GPTQ makes up for one weight's rounding with its neighbours, AWQ and SmoothQuant fold scales into the norms, and some
methods rotate the whole stream. The floor is the error of the original, rounded to nearest with the copy's schemes.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from llm_parity.checkpoints.inspection.conversion import as_rounded
from llm_parity.checkpoints.schemes.scheme import Activations, Scheme
from llm_parity.checkpoints.weights import Weights
from llm_parity.measure.side_by_side import SideBySide
from llm_parity.reference.models.as_served import everywhere
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.streamed import Outcome, StreamedReference, walk
from llm_parity.reference.spec import ReferenceSpec

_LEAST_FLOOR = 0.01
"""Folding scales or a rotation into 16-bit weights rounds them again."""
_HEAD_ROWS = 64
_SAME_EMBEDDING = 0.05


@dataclass(frozen=True)
class _RoundedToNearest:
    original: Weights
    copy: Weights

    def quantisation(self, name: str) -> Scheme | None:
        """Return the scheme. Smoothing moves error from the activations into the weights, so the floor has both."""
        scheme = self.copy.quantisation(name)
        if scheme is None or scheme.activations is None:
            return scheme
        return replace(scheme, activations=Activations(replace(scheme.activations.grid, rows=1)))

    def get(self, name: str) -> torch.Tensor | None:
        values, scheme = self.original.get(name), self.copy.quantisation(name)
        return as_rounded(values.float(), scheme) if values is not None and scheme and scheme.grid else values


def block_scores(spec: ReferenceSpec, copy: Weights, texts: list[list[int]]) -> dict[str, float]:
    """Return each block's error as a multiple of the floor. `spec` is the original's."""
    original, ours, nearest = (
        StreamedReference(replace(spec, weights=weights, engine_weights=weights, caches={}), None, same_dtype=False)
        for weights in (spec.weights, copy, _RoundedToNearest(spec.weights, copy))
    )
    layout, batch = original.layout, Batch([Sequence(at, tokens, len(tokens)) for at, tokens in enumerate(texts)])
    before, after = (reference.fp32.slots[f"{layout.embedding}.weight"].values for reference in (original, ours))
    rotations = {} if _error(after, before) <= _SAME_EMBEDDING else {ours.fp32: _rotation(before, after)}
    beside, padded_batches = SideBySide(original.fp32, rotations), original.padded_batches(batch)
    groups = [
        [Pass(original.fp32, padded, is_fed=False) for padded in padded_batches],
        [Pass(ours.fp32, padded, is_fed=True) for padded in padded_batches],
        [Pass(nearest.fp32, padded, True, everywhere(nearest.fp32)) for padded in padded_batches],
    ]
    walk([original, ours, nearest], [forward_pass for group in groups for forward_pass in group], beside)

    errors, floors = beside.errors(ours.fp32), beside.errors(nearest.fp32)
    errors = {layout.embedding: _error(after, before @ rotations[ours.fp32] if rotations else before), **errors}
    floors[layout.embedding] = _SAME_EMBEDDING / 2 if rotations else 0
    rows = np.linspace(0, batch.starts[-1] - 1, _HEAD_ROWS).astype(int)
    exact, *others = (Outcome(group)(rows, group[0].is_fed)[0] for group in groups)
    errors[layout.head], floors[layout.head] = (_error(logits, exact) for logits in others)
    return {name: error / max(floors[name], _LEAST_FLOOR) for name, error in errors.items()}


def _error(values: torch.Tensor, wanted: torch.Tensor) -> float:
    return float(((values - wanted).norm() / wanted.norm()).nan_to_num(1e6, 1e6))


def _rotation(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Return the orthogonal matrix that brings one embedding nearest to the other."""
    left, _, right = torch.linalg.svd((before.T @ after).nan_to_num(0, 0, 0).double())
    return (left @ right).to(before.dtype)
