"""The reference for a known family: truth and twin walk the model together, one layer's weights in memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.forward import Forward
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.spec import ReferenceSpec

Logits = Callable[[np.ndarray], list[torch.Tensor]]
"""For some rows of a batch: the truth's logits, then the twin's."""


class Observer(Protocol):
    def before_layer(self, layer: int, passes: list[Forward]) -> None:
        """The layer's weights are loaded, and the passes have not gone through it."""

    def after_sublayer(self, layer: int, outputs: dict[str, torch.Tensor]) -> None:
        """What the truth's blocks gave."""

    def finish(self, passes: list[Forward]) -> None: ...


class StreamedReference:
    def __init__(self, spec: ReferenceSpec, adapter: Checkpoint | None, twin: bool = True) -> None:
        self.truth = LayerwiseModel(spec, adapter, twin=False)
        self.sides = [self.truth, LayerwiseModel(spec, adapter, twin=True)] if twin else [self.truth]
        self.family, self.vocab_size = self.truth.family, int(self.truth.config.vocab_size)
        self.skipped_keys = self.truth.skipped_keys
        self.missing_tensors: list[str] = []  # Inspecting has named them already.
        if twin:
            self._share_head(self.sides[1])

    def _share_head(self, twin: LayerwiseModel) -> None:
        """The twin multiplies in float32 anyway. Where the values are the same, that saves widening them each time."""
        exact, rounded = (side.slots[f"{self.family.head}.weight"] for side in self.sides)
        if self.truth.dtype == torch.float32 and twin.model.get_submodule(self.family.head) is rounded.module:
            slices = zip(exact.module.weight.split(1024), rounded.module.weight.split(1024), strict=True)
            if all(ours.equal(theirs.float()) for ours, theirs in slices):
                rounded.put(exact.module.weight.data)

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        try:
            for slots in zip(*(side.streamed[index] for side in self.sides), strict=True):
                stored = self.truth.read(slots[0])
                exact = stored.to(self.truth.device, self.truth.dtype)
                slots[0].put(exact)
                for side, slot in zip(self.sides[1:], slots[1:], strict=True):
                    rounded = side.values_of(slot, stored)
                    dtype = torch.float32 if arithmetic.is_projection(slot.module) else side.dtype
                    slot.put(exact if rounded is stored and exact.dtype == dtype else rounded.to(side.device, dtype))
            yield
        finally:
            for side in self.sides:
                for slot in side.streamed[index]:
                    side.empty(slot)

    def run(self, batch: Batch, observers: Sequence[Observer] = (), twin: bool = True) -> Logits:
        passes = [Forward(side, batch) for side in self.sides[: 2 if twin else 1]]
        for index in self.truth.streamed:
            with self.layer(index):
                for observer in observers:
                    observer.before_layer(index, passes)
                for sublayer in (self.family.attention, self.family.mlp):
                    outputs = [one.advance(index, sublayer) for one in passes]
                    for observer in observers:
                        observer.after_sublayer(index, outputs[0])
        for observer in observers:
            observer.finish(passes)
        return lambda rows: [one.side.head(one.side.module(self.family.final_norm)(one.stream[rows])) for one in passes]
