"""Where a rank's shard lies in a matrix. SGLang's parallel layers descend from vLLM's, and name these alike."""

from typing import Any

import torch

from .host import Shard


def columns_of_linear(layer: Any, rank: int) -> tuple[int, int, int]:
    count = getattr(layer, "input_size_per_partition", layer.input_size)
    first = rank * count if count < layer.input_size else 0
    return first, first + count, layer.input_size


def shards_of_linear(layer: Any, outputs: torch.Tensor, rank: int, ranks: int) -> list[Shard]:
    wholes = list(getattr(layer, "output_sizes", [layer.output_size]))
    if hasattr(layer, "total_num_kv_heads"):  # Ranks share key and value heads where there are too few.
        wholes[1:] = [size // layer.num_kv_head_replicas for size in wholes[1:]]
    sizes = getattr(layer, "output_partition_sizes", wholes)
    return [
        Shard(sum(wholes[:at]) + rank * (wholes[at] // sizes[at]) // ranks * sizes[at], piece)
        for at, piece in enumerate(outputs.split(sizes, -1))
    ]


def shards_of_embedding(layer: Any, outputs: torch.Tensor) -> list[Shard]:
    """The vocabulary is padded."""
    start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    return [Shard(start, outputs[..., : end - start])]


def multiply_by_table(layer: Any, rows: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows.float() @ part.float().T for part in layer.weight.split(4096)], 1)


def routed_to(chosen: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return weights and ids. Kernels are made for the model's own number of experts, so the others get no weight."""
    others = torch.arange(top_k, device=chosen.device)
    ids = (chosen[:, None] + others) % (chosen.max() + 1)
    return (others == 0).float().expand(ids.shape).contiguous(), ids.int()
