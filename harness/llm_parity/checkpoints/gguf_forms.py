"""What llama.cpp's converter does to a tensor, for the model types whose layout is not known here.

The form is told from the values. That hides no fault: the engine is compared with the original's meaning.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Undo = Callable[["torch.Tensor"], "torch.Tensor"]
_MOST_MISFIT = 0.5
"""Relative to how much the original's values vary. Unrelated ones differ by 1.4."""


def undoing(stored: torch.Tensor, original: torch.Tensor, config: dict[str, Any]) -> Undo | None:
    """Return what gives the original's values back, or None where no known form fits. Matrices are output first."""
    misfits: dict[Undo, float] = {}
    for undo in _forms(config, len(original)):
        with contextlib.suppress(RuntimeError):  # The shape does not allow this form.
            if (values := undo(stored)).shape == original.shape:
                misfits[undo] = float((values - original).norm())
    best = min(misfits, key=misfits.__getitem__, default=None)
    return best if best and misfits[best] <= _MOST_MISFIT * float((original - original.mean()).norm()) else None


def _forms(config: dict[str, Any], length: int) -> Iterator[Undo]:
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    yield lambda stored: stored[:length]  # The vocabulary may be padded.
    yield lambda stored: stored - 1  # Gemma's norms.
    for count in {heads, config.get("num_key_value_heads") or heads}:
        yield partial(_swapped, (count, -1, 2), 1)  # RoPE on neighbours.
    yield partial(_swapped, (3, heads, -1), 0)  # Queries, keys and values, which the original has head by head.


def _swapped(shape: tuple[int, int, int], axis: int, stored: torch.Tensor) -> torch.Tensor:
    return stored.unflatten(0, shape).transpose(axis, axis + 1).flatten(0, 2)
