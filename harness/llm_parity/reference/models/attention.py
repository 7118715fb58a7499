"""Runs an attention block on sequences laid end to end, and opens it at its queries, keys and values."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface

Span = tuple[slice, dict[str, Any]]
"""A sequence's rows, and the mask and angles that transformers gives this layer for it."""
_NAME = "llm_parity"


def attend(
    block: torch.nn.Module, rows: torch.Tensor, spans: list[Span], given: Sequence[torch.Tensor] = ()
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The block's output, and its own queries, keys and values. Where some are `given`, it attends with those."""
    usual = block.config._attn_implementation
    own: list[torch.Tensor] = []
    kernel = AttentionInterface().get_interface(usual, sys.modules[type(block).__module__].eager_attention_forward)

    def by_sequence(parts: list[torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
        own.extend(part[0].transpose(0, 1).flatten(1) for part in parts)
        if given:
            size = parts[0].shape[-1]
            parts = [part.to(rows).unflatten(1, (-1, size)).transpose(0, 1)[None] for part in given]
        mixed = [
            kernel(block, *(part[:, :, span] for part in parts), arguments.get("attention_mask"), **options)[0]
            for span, arguments in spans
        ]
        return torch.cat(mixed, 1)

    angles = [arguments["position_embeddings"] for _, arguments in spans if "position_embeddings" in arguments]
    rotary = {"position_embeddings": [torch.cat(tables, 1) for tables in zip(*angles, strict=True)]} if angles else {}
    block.config._attn_implementation = _NAME
    try:
        return block(hidden_states=rows[None], attention_mask=None, by_sequence=by_sequence, **rotary)[0][0], own
    finally:
        block.config._attn_implementation = usual


def _kernel(block: Any, query: Any, key: Any, value: Any, mask: None, by_sequence: Any, **options: Any) -> Any:
    return by_sequence([query, key, value], options), None


AttentionInterface.register(_NAME, _kernel)


def joined(block: torch.nn.Module, by_rank: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Queries, keys and values, from each rank's share of them. Where key heads are too few, ranks hold copies."""
    heads = getattr(block.config, "num_key_value_heads", None) or block.config.num_attention_heads
    copies = max(1, len(by_rank[0]) // heads)
    return [torch.cat(shares[::step], 1) for shares, step in zip(by_rank, (1, copies, copies), strict=True)]
