"""How much of an adapter's update a merged copy holds."""

import math
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch

from llm_parity.checkpoints.weights import Weights, is_transposed
from llm_parity.measure.adapter_effect import Share, effect_of, share_of
from llm_parity.measure.scoring import TOP
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.spec import ReferenceSpec


@dataclass(frozen=True)
class UpdateSums:
    """Sums over the values of some tensors. Each is of a change from the base, times the intended update."""

    intended: float
    in_file: float
    in_dtype: float
    if_only_rounded: float
    """What a true merge keeps, once it is rounded to the file's dtype."""
    variance: float

    def __add__(self, other: "UpdateSums") -> "UpdateSums":
        return UpdateSums(*(first + second for first, second in zip(astuple(self), astuple(other), strict=True)))

    @property
    def share_in_file(self) -> Share:
        return Share(self.in_file / self.intended, math.sqrt(self.variance) / self.intended)

    @property
    def share_in_dtype(self) -> Share:
        return replace(self.share_in_file, value=self.in_dtype / self.intended)


@dataclass(frozen=True)
class UpdateInWeights:
    by_tensor: dict[str, UpdateSums]
    is_quantised: bool
    adapter: str
    base: str
    dtype: str
    is_wrongly_tied: bool
    """The adapter makes the head and the embedding differ, and the copy has one tensor for both."""


def update_in_weights(copy: Weights, merged: ReferenceSpec, base: Weights, adapter: str) -> UpdateInWeights | None:
    """Regress the copy's change on the update. Rounding has no direction, so the slope shows through much noise."""
    by_tensor = {name: sums for name in merged.model.expected if (sums := _sums(name, copy, merged, base))}
    if not by_tensor:
        return None
    is_quantised = any(map(copy.quantisation, by_tensor))
    return UpdateInWeights(
        by_tensor, is_quantised, adapter, merged.model.source, merged.dtype, _is_wrongly_tied(copy, merged)
    )


def _is_wrongly_tied(copy: Weights, merged: ReferenceSpec) -> bool:
    layout = merged.model.layout
    if layout is None or not layout.is_tied:
        return False

    def is_tied(weights: Weights) -> bool:
        head, embedding = weights.get(layout.head_tensor), weights.get(layout.embedding_tensor)
        return head is None or embedding is None or head.equal(embedding)

    return is_tied(copy) and not is_tied(merged.weights)


def _sums(name: str, copy: Weights, merged: ReferenceSpec, base: Weights) -> UpdateSums | None:
    before, after = base.get(name), merged.weights.get(name)
    if before is None or after is None or after.shape[1:] != before.shape[1:] or not after.ndim:
        return None
    update = after[: len(before)].float() - before.float()  # Rows of added tokens are compared as tensors.
    if not update.any() or (stored := copy.get(name)) is None:
        return None
    if is_transposed(merged.model, name) and bool(copy.quantisation(name)) != bool(base.quantisation(name)):
        stored = stored.T
    if (stored := stored[: len(before)]).shape != before.shape:
        return None

    def product(values: torch.Tensor) -> float:
        return float(((values.float() - before.float()) * update).sum(dtype=torch.float64))

    intended, in_file = float(update.square().sum(dtype=torch.float64)), product(stored)
    residual = stored.float() - before.float() - in_file / intended * update
    in_dtype = in_file if copy.quantisation(name) else product(stored.to(getattr(torch, merged.dtype)))
    variance = float((residual * update).square().sum(dtype=torch.float64))
    return UpdateSums(intended, in_file, in_dtype, product(after[: len(before)].to(stored.dtype)), variance)


def update_in_outputs(copy: Weights, merged: ReferenceSpec, base: Weights, texts: list[list[int]]) -> Share | None:
    """Regress log-probabilities, for a calibrated copy, whose weights were scaled or rotated on purpose."""
    batch = Batch([Sequence(index, tokens, 1) for index, tokens in enumerate(texts)])
    rows = np.arange(batch.starts[-1])
    top, sides = None, []
    for weights in (merged.weights, base, copy):
        spec = replace(merged, weights=weights, engine_weights=weights, caches={})
        values = StreamedReference(spec, None, same_dtype=False).run(batch, same_dtype=False)(rows)[0].log_softmax(-1)
        top = values.topk(TOP).indices if top is None else top
        sides.append(values.gather(1, top))
    return share_of([effect_of(*row) for row in zip(*sides, strict=True)], [0.0] * len(rows))
