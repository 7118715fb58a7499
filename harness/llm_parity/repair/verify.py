"""Checks on the reference that a copy computes what was intended."""

import numpy as np

from llm_parity.checks.limits import Limits
from llm_parity.checks.result import times
from llm_parity.measure.scoring import TOP, rms_error
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.repair.outcome import RefusedError
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS

_EXACT = 1e-4


def verify(intended: Reference, copy: Reference, tokenizer: ReferenceTokenizer, rounded: bool) -> str:
    """Check the copy against what was intended.

    Each reference has one entry for its adapter. A copy that is not `rounded` anew must be exact.
    """
    prompts = [tokenizer.encode(prompt.prompt or "")[:32] for prompt in DEFAULT_PROMPTS]
    with computing():
        variants = [reference.variant(0) for reference in (intended, copy)]
        added = [token for token in sorted(tokenizer.added_tokens)[-16:] if token < variants[0].vocab_size]
        batch = Batch([Sequence(at, ids, 1) for at, ids in enumerate([*prompts, [*prompts[0], *added]])])
        rows = np.arange(batch.starts[-1])
        fp32, same_dtype = (logits.float().log_softmax(-1) for logits in variants[0].run(batch)(rows))
        fixed = variants[1].run(batch)(rows)[0].float().log_softmax(-1)
    if skipped := [key for variant in variants for key in (*variant.skipped_keys, *variant.missing_tensors)]:
        raise RefusedError(f"{skipped[0]} is missing or is skipped on loading, so the copy would not be whole.")
    if fixed.shape != fp32.shape:
        raise RefusedError(f"The copy would have {fixed.shape[1]:,} tokens, and the model has {fp32.shape[1]:,}.")
    top = fp32.topk(TOP).indices
    miss, floor = (float(rms_error(fp32, other, top).mean()) for other in (fixed, same_dtype))
    # The copy adds one rounding to what an engine does anyway, so it must stay within that noise.
    if not miss <= (floor * Limits().logprob / 2 if rounded else _EXACT):
        amount = times(miss / floor, Limits().logprob / 2) if rounded else f"{miss:.2g} where it must be zero"
        raise RefusedError(f"The copy would not compute the same: its log-probability error is {amount}.")
    where = f"at {len(rows)} positions"
    if not rounded:
        return f"Verified on the reference: the copy gives the same log-probabilities {where}."
    return f"Verified on the reference: {where}, log-probability error is {miss:.2g}; 16-bit noise is {floor:.2g}."
