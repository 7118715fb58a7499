"""Which experts the engine chose."""

import torch

from llm_parity.reference.models.forward import Forward

_TIE_BREAKS = 48  # Enough random orders to meet each way of breaking a tie among four.


def engine_choice(
    truth: Forward, layer: int, rows: torch.Tensor, logits: torch.Tensor, output: torch.Tensor
) -> torch.Tensor:
    """The top of the engine's router logits. In 16 bits they often tie, and its output then tells which it took."""
    count, block = truth.side.config.num_experts_per_tok, truth.side.family.mlp.block
    top = logits.float().topk(count)
    last, chosen = top.values[:, -1:], top.indices
    unsure = ((logits >= last).sum(1) > count).nonzero()[:, 0]
    if not len(unsure):
        return chosen
    above, tied = logits[unsure] > last[unsure], logits[unsure] == last[unsure]
    generator, misses = torch.Generator().manual_seed(0), []
    options: list[torch.Tensor] = []
    for _ in range(_TIE_BREAKS):
        order = 3 * above + tied * (1 + torch.rand(tied.shape[1], generator=generator).to(tied.device))
        truth.experts = order.topk(count).indices.sort().values
        if not any(truth.experts.equal(option) for option in options):
            options.append(truth.experts)
            misses.append((truth.apply(layer, block, rows[unsure]) - output[unsure]).norm(dim=1))
    chosen[unsure] = torch.stack(options)[torch.stack(misses).argmin(0), torch.arange(len(unsure))]
    return chosen
