"""What quantising cost: the quantised model against its original, both in full precision."""

import numpy as np
import torch

from llm_parity.measure.scoring import kl_divergence, log_probabilities
from llm_parity.measure.side_by_side import SideBySide
from llm_parity.records.measurements import Cost
from llm_parity.reference.models.as_served import everywhere
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.streamed import Outcome, StreamedReference, walk

_LOGIT_ROWS = 64


def measure_cost(original: StreamedReference, quantised: StreamedReference, texts: list[list[int]]) -> Cost:
    """Measure what quantising costs.

    The quantised one also rounds its activations and its KV cache as the engine does.
    """
    batch = Batch([Sequence(at, tokens[:-1], len(tokens) - 1) for at, tokens in enumerate(texts)])
    following = torch.tensor([token for tokens in texts for token in tokens[1:]])[:, None]
    padded_batches, rounds, beside = (
        original.padded_batches(batch),
        everywhere(quantised.fp32),
        SideBySide(original.fp32),
    )
    exact = [Pass(original.fp32, padded, is_fed=False) for padded in padded_batches]
    free, fed = (
        [Pass(quantised.fp32, padded, is_fed, rounds) for padded in padded_batches] for is_fed in (False, True)
    )
    walk([original, quantised], [*exact, *free, *fed], beside)

    figures, before_at, after_at = [], Outcome(exact), Outcome(free)
    for rows in np.array_split(np.arange(len(following)), -(-len(following) // _LOGIT_ROWS)):
        before = before_at(rows)[0].log_softmax(-1)
        after = log_probabilities(after_at(rows)[0], before)
        surprise = (before - after).gather(1, following[rows].to(before.device))[:, 0]
        figures.append(torch.stack([kl_divergence(before, after), before.argmax(1) == after.argmax(1), surprise]))
    kl, agrees, surprises = torch.cat(figures, 1).cpu().numpy()
    losses = beside.errors(quantised.fp32, of_stream=True)
    return Cost(kl, agrees, surprises, {name: losses[name] for name in original.layout.main_blocks if name in losses})
