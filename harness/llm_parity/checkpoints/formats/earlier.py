"""A model as it might have been some steps of training ago: every value is a little off."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes.keys import is_bnb_state
from llm_parity.checkpoints.writer import copy_small_files, stored_tensors, write_tensors

if TYPE_CHECKING:
    import torch

_SPREAD = 0.2  # Far more than rounding, and a scale stays positive.


def write(model: Checkpoint, folder: Path) -> None:
    copy_small_files(model, folder)
    write_tensors(folder, _shaken(model))


def _shaken(model: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors, perturbed. Of a quantised matrix, only the scales change."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for key, values in stored_tensors(model):
        if values.is_floating_point() and values.element_size() > 1 and not is_bnb_state(key):
            factors = torch.empty(values.shape).uniform_(1 - _SPREAD, 1 + _SPREAD, generator=generator)
            yield key, (values * factors).to(values.dtype)
        else:
            yield key, values
