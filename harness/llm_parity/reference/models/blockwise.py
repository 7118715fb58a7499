"""Attention over a long sequence, some queries at a time, for a model whose kernel would need the whole square.

A soft cap needs eager attention, and a window needs a mask. Each block of queries gets the model's usual kernel, with
only the keys that it can see. So memory follows the length, and with a window so does time.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

_LONG = 1024
_QUERIES = 512
_KEYS_OF_A_STEP = 2**21
"""Queries times keys, for each head, where the kernel holds all their scores."""
_NAMES = {"eager": "llm_parity_blocks_of_scores", "sdpa": "llm_parity_blocks"}


class _Mask:
    """What transformers would build its mask from."""

    def __init__(self, kernel: str, **settings: Any) -> None:
        self._kernel, self._settings = kernel, settings | {"allow_is_causal_skip": False}

    def part(self, queries: slice, keys: slice, kernel: str | None = None) -> torch.Tensor:
        lengths = {"q_length": queries.stop - queries.start, "kv_length": keys.stop - keys.start}
        offsets = {"q_offset": queries.start, "kv_offset": keys.start}
        return AttentionMaskInterface()[kernel or self._kernel](**self._settings | lengths | offsets)

    def keys_of(self, queries: slice) -> slice:
        """Return the keys that these queries can see.

        In a causal model, no later query sees further back than the first.
        """
        first = self.part(slice(queries.start, queries.start + 1), slice(0, queries.stop), "sdpa")
        return slice(int(first.flatten(0, -2).any(0).int().argmax()), queries.stop)


def _attend(kernel: str, module: Any, *operands: Any, **settings: Any) -> tuple[torch.Tensor, None]:
    query, key, value = operands[:3]
    mask = operands[3] if len(operands) > 3 else settings.pop("attention_mask")
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    attend, length, parts = AttentionInterface().get_interface(kernel, eager), query.shape[2], []
    step = min(_QUERIES, max(16, _KEYS_OF_A_STEP // length)) if kernel == "eager" else _QUERIES
    for start in range(0, length, step):
        queries = slice(start, min(start + step, length))
        keys = mask.keys_of(queries)
        block_operands = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        parts.append(attend(module, *block_operands, mask.part(queries, keys), **settings)[0])
    return torch.cat(parts, 1), None


for _kernel, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _kernel))
    AttentionMaskInterface.register(_name, partial(_Mask, _kernel))


@contextlib.contextmanager
def in_blocks(model: Any, length: int) -> Iterator[None]:
    """Compute attention in blocks.

    Only for a model that takes flex attention, since that one hands its mask on without looking at it.
    """
    config = model.config.get_text_config()
    usual = config._attn_implementation
    has_window = any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    if length > _LONG and usual in _NAMES and (usual == "eager" or has_window) and model._supports_flex_attn:
        config._attn_implementation_internal = _NAMES[usual]
    try:
        yield
    finally:
        config._attn_implementation_internal = usual
