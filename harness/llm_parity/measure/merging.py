"""How much of an adapter's update a merged copy holds, and where the rest went."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import found
from llm_parity.checkpoints.weights import Weights, is_transposed
from llm_parity.checks.adapters import Share, share_of
from llm_parity.checks.limits import LEAST_SHARE
from llm_parity.measure.adapter_effect import effect_of
from llm_parity.measure.scoring import TOP
from llm_parity.records.coverage import Gap
from llm_parity.records.finding import Finding, listing
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.spec import ReferenceSpec

_NOTHING = 0.01
_TO_16_BITS = "Merge it into the dequantised base, and serve that in 16 bits or quantise it anew."


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(frozen=True)
class _Sums:
    """Over the values of some tensors. Each product is with the intended update."""

    intended: float
    in_file: float
    in_dtype: float
    if_only_rounded: float
    """What a true merge keeps, once it is rounded to the file's dtype."""
    variance: float

    def share(self, product: float) -> Share:
        return Share(product / self.intended, math.sqrt(self.variance) / self.intended)


def in_weights(copy: Checkpoint, weights: Weights, merged: ReferenceSpec, base: Weights, adapter: str) -> Comparison:
    """Rounding has no direction, so the slope of the copy's change on the update shows through much larger noise."""
    sums = {name: own for name in merged.model.expected if (own := _sums(name, weights, merged, base))}
    if not sums:
        return Comparison()
    total = _Sums(*map(sum, zip(*(vars(own).values() for own in sums.values()), strict=True)))
    in_file, served = total.share(total.in_file), total.share(total.in_dtype)
    mend = (adapter, "--merge", "--base", merged.model.source)
    is_quantised = any(map(weights.quantisation, sums))
    if in_file.is_mostly_gone and total.if_only_rounded < LEAST_SHARE * total.intended:
        why = "It is so small that rounding the merged weights removed the rest. Merge and serve it in float32."
    elif in_file.is_mostly_gone and in_file.value < _NOTHING and not is_quantised:
        text = (
            f"Nothing was merged: {copy.source} has the weights of the base, {merged.model.source}, and none of "
            "the adapter's changes. Merge the adapter again."
        )
        return Comparison([found("nothing-merged", text).but(mend=mend)])
    elif in_file.is_mostly_gone and is_quantised:
        why = f"A merge into quantised weights does that: rounding them again puts most values back. {_TO_16_BITS}"
        dequantised = (adapter, "--merge-into", "dequantised", "--base", merged.model.source)
        return Comparison([_lost(copy, in_file, why).but(mend=dequantised if copy.bnb_bits == 4 else mend)])
    elif in_file.is_mostly_gone:
        why = "The merge lost the rest: it had too small a scale, or went into quantised weights. Merge it again."
        return Comparison([_lost(copy, in_file, why).but(mend=mend)])
    elif served.is_mostly_gone:
        text = f"Loading {copy.source} in {merged.dtype} rounds the adapter's update away, and leaves {served} of it."
        return Comparison([found("update-lost", f"{text} Serve it with --dtype float32.")])
    else:
        return _left_out(sums, mend) or Comparison(gaps=_unless_known(served))
    return Comparison([_lost(copy, in_file, why)])


def _sums(name: str, copy: Weights, merged: ReferenceSpec, base: Weights) -> _Sums | None:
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
    misfit = stored.float() - before.float() - in_file / intended * update
    in_dtype = in_file if copy.quantisation(name) else product(stored.to(getattr(torch, merged.dtype)))
    variance = float((misfit * update).square().sum(dtype=torch.float64))
    return _Sums(intended, in_file, in_dtype, product(after[: len(before)].to(stored.dtype)), variance)


def _left_out(sums: dict[str, _Sums], mend: tuple[str, ...]) -> Comparison | None:
    """The other tensors must not hide those that the merge passed by."""
    lacking = [
        name
        for name, own in sums.items()
        if own.share(own.in_file).is_mostly_gone and own.in_file < LEAST_SHARE * own.if_only_rounded
        if own.if_only_rounded >= LEAST_SHARE * own.intended
    ]
    if not lacking:
        return None
    share = sums[lacking[0]].share(sums[lacking[0]].in_file)
    text = f"The merge left out the update of {listing(lacking)}: the first has {share} of it. Merge the adapter again."
    return Comparison([found("update-lost", text, lacking[0]).but(mend=mend)])


def in_outputs(
    copy: Checkpoint, weights: Weights, merged: ReferenceSpec, base: Weights, texts: list[list[int]]
) -> Comparison:
    """For a calibrated copy, whose weights were scaled or rotated on purpose."""
    batch = Batch([Sequence(at, tokens, 1) for at, tokens in enumerate(texts)])
    rows = np.arange(batch.starts[-1])
    specs = (replace(merged, weights=own, engine_weights=own, caches={}) for own in (merged.weights, base, weights))
    top, sides = None, []
    for spec in specs:
        values = StreamedReference(spec, None, twin=False).run(batch, twin=False)(rows)[0].log_softmax(-1)
        top = values.topk(TOP).indices if top is None else top
        sides.append(values.gather(1, top))
    share = share_of([effect_of(*row) for row in zip(*sides, strict=True)], [0.0] * len(rows))
    if share and share.is_mostly_gone:
        return Comparison([_lost(copy, share, "It was calibrated from other weights. Quantise the merged model.")])
    return Comparison(gaps=_unless_known(share) if share else [])


def _lost(copy: Checkpoint, share: Share, why: str) -> Finding:
    return found("update-lost", f"Only {share} of the adapter's update is in {copy.source}. {why}")


def _unless_known(share: Share) -> list[Gap]:
    reason = "the adapter's update is too small beside this copy's rounding to tell whether it is there"
    way_out = "Check the merged model from before it was quantised, and give that as this copy's --reference."
    return [] if share.is_known else [Gap(check="checkpoint", reason=reason, way_out=way_out)]
