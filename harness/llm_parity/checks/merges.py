"""Is an adapter's update in a merged copy, and if not, where did it go?"""

import functools
import operator

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.checks.adapters import is_known, is_mostly_gone
from llm_parity.checks.limits import LEAST_SHARE, NOTHING_MERGED
from llm_parity.measure.adapter_effect import Share
from llm_parity.measure.merging import UpdateInWeights
from llm_parity.records.coverage import Gap
from llm_parity.records.finding import Finding, listing

_UNKNOWN = Gap(
    check="checkpoint",
    reason="the adapter's update is too small beside this copy's rounding to tell whether it is there",
    way_out="Check the merged model from before it was quantised, and give that as this copy's --reference.",
)


def check_merge(copy: Checkpoint, update: UpdateInWeights | Share) -> Finding | Gap | None:
    """Return None where the update is there. A `Share` is one that was measured in a calibrated copy's outputs."""
    if isinstance(update, Share):
        if is_mostly_gone(update):
            return _lost(copy, update, "It was calibrated from other weights. Quantise the merged model.")
        return None if is_known(update) else _UNKNOWN
    total = functools.reduce(operator.add, update.by_tensor.values())
    in_file, served = total.share_in_file, total.share_in_dtype
    if is_mostly_gone(in_file) and total.if_only_rounded < LEAST_SHARE * total.intended:
        why = "It is so small that rounding the merged weights removed the rest. Merge and serve it in float32."
        return _lost(copy, in_file, why)
    if is_mostly_gone(in_file):
        return _lost_in_merge(copy, update, in_file)
    if update.is_wrongly_tied:
        text = (
            "The head is tied to the embedding, and the adapter does not change both alike. So the merge put one's "
            "update into the other too. Untie them, and merge again."
        )
        return file_finding("conversion-tensor", text, copy.layout.embedding_tensor if copy.layout else None).but(
            mend=_merging_again(update)
        )
    if is_mostly_gone(served):
        text = f"Loading {copy.source} in {update.dtype} rounds the adapter's update away, and leaves {served} of it."
        return file_finding("update-lost", f"{text} Serve it with --dtype float32.")
    return _left_out(update) or (None if is_known(served) else _UNKNOWN)


def _merging_again(update: UpdateInWeights) -> tuple[str, ...]:
    return update.adapter, "--merge", "--base", update.base


def _lost_in_merge(copy: Checkpoint, update: UpdateInWeights, share: Share) -> Finding:
    fix = _merging_again(update)
    if update.is_quantised:
        why = (
            "A merge into quantised weights does that: rounding them again puts most values back. "
            "Merge it into the dequantised base, and serve that in 16 bits or quantise it anew."
        )
        if copy.bnb_bits == 4:
            fix = (update.adapter, "--merge-into", "dequantised", "--base", update.base)
        return _lost(copy, share, why).but(mend=fix)
    if share.value < NOTHING_MERGED:
        text = (
            f"Nothing was merged: {copy.source} has the weights of the base, {update.base}, and none of "
            "the adapter's changes. Merge the adapter again."
        )
        return file_finding("nothing-merged", text).but(mend=fix)
    why = "The merge lost the rest: it had too small a scale, or went into quantised weights. Merge it again."
    return _lost(copy, share, why).but(mend=fix)


def _left_out(update: UpdateInWeights) -> Finding | None:
    """Report the tensors that the merge passed by, which the others must not hide."""
    lacking = [
        name
        for name, sums in update.by_tensor.items()
        if is_mostly_gone(sums.share_in_file) and sums.in_file < LEAST_SHARE * sums.if_only_rounded
        if sums.if_only_rounded >= LEAST_SHARE * sums.intended
    ]
    if not lacking:
        return None
    share = update.by_tensor[lacking[0]].share_in_file
    text = f"The merge left out the update of {listing(lacking)}: the first has {share} of it. Merge the adapter again."
    return file_finding("update-lost", text, lacking[0]).but(mend=_merging_again(update))


def _lost(copy: Checkpoint, share: Share, why: str) -> Finding:
    return file_finding("update-lost", f"Only {share} of the adapter's update is in {copy.source}. {why}")
