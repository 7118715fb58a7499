"""Truth and twin walk the model together, with one layer's weights in memory."""

import contextlib
import math
from collections.abc import Container, Iterator
from typing import Protocol

import numpy as np
import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.reference.models.as_served import rounding_as_served
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.blockwise import in_blocks
from llm_parity.reference.models.layerwise import LayerwiseModel, Slot
from llm_parity.reference.models.passes import PaddedBatch, Pass, lanes_of, logits_from, pausing
from llm_parity.reference.spec import ReferenceSpec


class Observer(Protocol):
    feeds: bool
    """It needs passes of its own, to put the engine's rows into. In each layer they go first, the truth's leading."""

    def watch(self, side: LayerwiseModel) -> contextlib.AbstractContextManager[None]: ...


class Outcome:
    """What the passes ended with."""

    def __init__(self, passes: list[Pass]) -> None:
        self._ends: dict[tuple[bool, bool], tuple[Pass, torch.Tensor]] = {}
        for kind in dict.fromkeys((one.is_fed, one.side.is_twin) for one in passes):
            lanes = [one for one in passes if (one.is_fed, one.side.is_twin) == kind]
            order = np.concatenate([one.lane.rows for one in lanes]).argsort()
            self._ends[kind] = lanes[0], torch.cat([one.hidden for one in lanes])[order]

    def __call__(self, rows: np.ndarray, fed: bool = False) -> list[torch.Tensor]:
        """For some rows of the batch: the truth's logits, then the twin's."""
        return [logits_from(one, hidden[rows]) for one, hidden in self._ends.values() if one.is_fed == fed]

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The truth's logits for any hidden states."""
        return logits_from(self._ends[False, False][0], hidden)


class StreamedReference:
    def __init__(self, spec: ReferenceSpec, adapter: Checkpoint | None, twin: bool = True) -> None:
        self.truth = LayerwiseModel(spec, adapter, twin=False)
        self.sides = [self.truth, LayerwiseModel(spec, adapter, twin=True)] if twin else [self.truth]
        self.layout, self.vocab_size = self.truth.layout, int(self.truth.config.vocab_size)
        self.skipped_keys = self.truth.skipped_keys
        self.missing_tensors: list[str] = []  # Inspecting has named them already.
        rope = str(getattr(self.truth.config, "rope_parameters", ""))
        self.rope_follows_length = "dynamic" in rope or "longrope" in rope
        self._has_own_code = spec.trust_remote_code and "auto_map" in spec.model.config
        if twin:
            self._share_head(self.sides[1])

    def _share_head(self, twin: LayerwiseModel) -> None:
        """The twin multiplies in float32 anyway. Where the values are the same, that saves widening them each time."""
        exact, rounded = (side.slots[f"{self.layout.head}.weight"] for side in self.sides)
        is_plain = twin.module(self.layout.head) is rounded.module and rounded.module in twin.imitated
        if self.truth.dtype == torch.float32 and is_plain:
            slices = zip(exact.values.split(1024), rounded.values.split(1024), strict=True)
            if all(ours.equal(theirs.float()) for ours, theirs in slices):
                rounded.put(exact.values)

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        try:
            for slots in zip(*(side.streamed[index] for side in self.sides), strict=True):
                stored = self.truth.read(slots[0])
                exact = stored.to(self.truth.device, slots[0].dtype)
                slots[0].put(exact)
                for side, slot in zip(self.sides[1:], slots[1:], strict=True):
                    rounded, dtype = side.values_of(slot, stored), self._twin_dtype(side, slot)
                    slot.put(exact if rounded is stored and exact.dtype == dtype else rounded.to(side.device, dtype))
            yield
        finally:
            for side in self.sides:
                for slot in side.streamed[index]:
                    side.empty(slot)

    def _twin_dtype(self, twin: LayerwiseModel, slot: Slot) -> torch.dtype:
        """Projections multiply in float32. But Mamba's mixers also use such a weight without calling its module."""
        in_mixer = self.layout.blocks.get(self.layout.block_of(slot.name)) == "mixer"
        return torch.float32 if slot.module in twin.imitated and not in_mixer else slot.dtype

    def lanes(self, batch: Batch) -> list[PaddedBatch]:
        return lanes_of(batch, self.truth.device, together=not self.rope_follows_length and not self._has_own_code)

    def run(
        self, batch: Batch, observer: Observer | None = None, twin: bool = True, rounds: Container[str] = ()
    ) -> Outcome:
        """`rounds` is for the fed passes."""
        sides = self.sides[: 2 if twin else 1]
        kinds = (True, False) if observer and observer.feeds else (False,)
        lanes = self.lanes(batch)
        passes = [Pass(side, lane, fed, rounds if fed else ()) for lane in lanes for fed in kinds for side in sides]
        walk([self], passes, observer)
        return Outcome(passes)


def walk(
    references: list[StreamedReference], passes: list[Pass], observer: Observer | None, last_layer: float = math.inf
) -> None:
    """Runs the passes to their ends, or through `last_layer`. In each layer they go in their order."""
    with contextlib.ExitStack() as stack:
        for side in dict.fromkeys(one.side for one in passes):
            stack.enter_context(
                rounding_as_served(side, observer.watch(side) if observer else contextlib.nullcontext())
            )
            stack.enter_context(pausing(side))
            stack.enter_context(in_blocks(side.model, max(one.lane.tokens.shape[1] for one in passes)))
            if references[0].rope_follows_length:
                _forget_longest_sequence(side)
        for one in passes:
            stack.callback(one.throw)  # After a failure, the others are still waiting.
        waiting = {one: one.switch() for one in passes}
        while (
            index := next((at for at in waiting.values() if at is not None), None)
        ) is not None and index <= last_layer:
            with contextlib.ExitStack() as layers:
                for reference in references:
                    layers.enter_context(reference.layer(index))
                waiting |= {one: one.switch() for one, at in waiting.items() if at == index}


def _forget_longest_sequence(side: LayerwiseModel) -> None:
    """Dynamic RoPE remembers it, until a short one resets it."""
    (lane,) = lanes_of(Batch.of([0]), side.device, together=False)
    one = Pass(side, lane, is_fed=False)
    one.switch()
    one.throw()
