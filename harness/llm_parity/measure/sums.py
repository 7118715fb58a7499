"""Gives the same-dtype reference the error of attention that adds each weighted value to a sum in float16."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from llm_parity.reference.models.arithmetic import rounding_unit
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import current_pass
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped


class SumsIn16Bits:
    """That error is a random walk, of half a rounding unit for each key."""

    feeds = False

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in side.layout.attention_blocks if side.is_same_dtype else ():
                stack.enter_context(wrapped(side.module(block), self._moved))
            yield

    def _moved(self, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        padded, output = current_pass().padded, forward(*args, **options)
        rows, keys = padded.take(first_tensor(output)), torch.as_tensor(self._batch.rows.position[padded.rows] + 1)
        size = keys.sqrt()[:, None] * rounding_unit(torch.float16) / 2
        factors = 1 + size * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        moved = (rows * factors.to(rows.device)).to(rows.dtype)
        return with_first_tensor(output, padded.put(first_tensor(output).clone(), moved))
