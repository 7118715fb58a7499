"""The FP32 and the same-dtype reference walk the model together, with one layer's weights in memory."""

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
from llm_parity.reference.models.passes import PaddedBatch, Pass, logits_from, padded_batches_of, pausing
from llm_parity.reference.models.taps import attending_to_earlier_rows
from llm_parity.reference.spec import ReferenceSpec


class Observer(Protocol):
    feeds: bool
    """It needs passes of its own, to put the engine's rows into. In each layer they go first, led by FP32's."""

    def watch(self, side: LayerwiseModel) -> contextlib.AbstractContextManager[None]: ...


class Outcome:
    """What the passes ended with."""

    def __init__(self, passes: list[Pass]) -> None:
        self._ends: dict[tuple[bool, bool], tuple[Pass, torch.Tensor]] = {}
        for kind in dict.fromkeys((forward_pass.is_fed, forward_pass.side.is_same_dtype) for forward_pass in passes):
            padded_batches = [
                forward_pass
                for forward_pass in passes
                if (forward_pass.is_fed, forward_pass.side.is_same_dtype) == kind
            ]
            order = np.concatenate([forward_pass.padded.rows for forward_pass in padded_batches]).argsort()
            self._ends[kind] = (
                padded_batches[0],
                torch.cat([forward_pass.hidden for forward_pass in padded_batches])[order],
            )

    def __call__(self, rows: np.ndarray, fed: bool = False) -> list[torch.Tensor]:
        """Return the logits of some rows of the batch: the FP32 reference's, then the same-dtype reference's."""
        return [
            logits_from(forward_pass, hidden[rows])
            for forward_pass, hidden in self._ends.values()
            if forward_pass.is_fed == fed
        ]

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the FP32 reference's logits for any hidden states."""
        return logits_from(self._ends[False, False][0], hidden)


class StreamedReference:
    def __init__(self, spec: ReferenceSpec, adapter: Checkpoint | None, same_dtype: bool = True) -> None:
        self.fp32 = LayerwiseModel(spec, adapter, same_dtype=False)
        self.sides = [self.fp32, LayerwiseModel(spec, adapter, same_dtype=True)] if same_dtype else [self.fp32]
        self.layout, self.vocab_size = self.fp32.layout, int(self.fp32.config.vocab_size)
        self.skipped_keys = self.fp32.skipped_keys
        self.missing_tensors: list[str] = []  # Inspecting has named them already.
        rope = str(getattr(self.fp32.config, "rope_parameters", ""))
        self.rope_follows_length = "dynamic" in rope or "longrope" in rope
        self._has_own_code = spec.trust_remote_code and "auto_map" in spec.model.config
        self._ended: dict[LayerwiseModel, Pass] = {}
        if same_dtype and self.layout.head:
            self._share_head(self.sides[1])

    def _share_head(self, same_dtype: LayerwiseModel) -> None:
        """Let the two share one head.

        Where both multiply in float32 and the values are the same, this saves widening them each time.
        """
        exact, rounded = (side.slots[f"{self.layout.head}.weight"] for side in self.sides)
        is_plain = same_dtype.module(self.layout.head) is rounded.module and same_dtype.widens(rounded)
        if self.fp32.dtype == torch.float32 and is_plain:
            slices = zip(exact.values.split(1024), rounded.values.split(1024), strict=True)
            if all(ours.equal(theirs.float()) for ours, theirs in slices):
                rounded.put(exact.values)

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        try:
            for slots in zip(*(side.streamed[index] for side in self.sides), strict=True):
                stored = self.fp32.read(slots[0])
                exact = stored.to(self.fp32.device, slots[0].dtype)
                slots[0].put(exact)
                for side, slot in zip(self.sides[1:], slots[1:], strict=True):
                    rounded, dtype = side.values_of(slot, stored), self._engine_dtype(side, slot)
                    slot.put(exact if rounded is stored and exact.dtype == dtype else rounded.to(side.device, dtype))
            yield
        finally:
            for side in self.sides:
                for slot in side.streamed[index]:
                    side.empty(slot)

    def _engine_dtype(self, same_dtype: LayerwiseModel, slot: Slot) -> torch.dtype:
        """Return the dtype to hold a weight in.

        A projection may multiply in float32. But Mamba's mixers also use such a weight without calling its module.
        """
        in_mixer = self.layout.blocks.get(self.layout.block_of(slot.name)) == "mixer"
        return torch.float32 if same_dtype.widens(slot) and not in_mixer else slot.dtype

    def padded_batches(self, batch: Batch) -> list[PaddedBatch]:
        return padded_batches_of(
            batch, self.fp32.device, together=not self.rope_follows_length and not self._has_own_code
        )

    def run(
        self, batch: Batch, observer: Observer | None = None, same_dtype: bool = True, rounds: Container[str] = ()
    ) -> Outcome:
        """Run a batch. `rounds` is for the passes that get the engine's rows."""
        sides = self.sides[: 2 if same_dtype else 1]
        kinds = (True, False) if observer and observer.feeds else (False,)
        padded_batches = self.padded_batches(batch)
        passes = [
            Pass(side, padded, fed, rounds if fed else ())
            for padded in padded_batches
            for fed in kinds
            for side in sides
        ]
        walk([self], passes, observer)
        self._ended |= {forward_pass.side: forward_pass for forward_pass in passes}
        return Outcome(passes)

    def logits(self, side: LayerwiseModel, hidden: torch.Tensor) -> torch.Tensor:
        """Return one side's logits for the decoder's output."""
        if side not in self._ended:
            self.run(Batch.of([0]))
        return logits_from(self._ended[side], hidden)


def walk(
    references: list[StreamedReference], passes: list[Pass], observer: Observer | None, last_layer: float = math.inf
) -> None:
    """Run the passes to their ends, or through `last_layer`. In each layer they go in their order."""
    with contextlib.ExitStack() as stack:
        for side in dict.fromkeys(forward_pass.side for forward_pass in passes):
            stack.enter_context(
                rounding_as_served(side, observer.watch(side) if observer else contextlib.nullcontext())
            )
            if any(forward_pass.padded.first_position for forward_pass in passes):
                stack.enter_context(attending_to_earlier_rows(side))
            stack.enter_context(pausing(side))
            # Blocks take a mask to be causal, and an image's need not be.
            lengths = [forward_pass.padded.tokens.shape[1] for forward_pass in passes if not forward_pass.padded.chat]
            stack.enter_context(in_blocks(side.model, max(lengths, default=0)))
            if references[0].rope_follows_length:
                _forget_longest_sequence(side)
        for forward_pass in passes:
            stack.callback(forward_pass.throw)  # After a failure, the others are still waiting.
        waiting = {forward_pass: forward_pass.switch() for forward_pass in passes}
        while (
            index := next((at for at in waiting.values() if at is not None), None)
        ) is not None and index <= last_layer:
            with contextlib.ExitStack() as layers:
                for reference in references:
                    layers.enter_context(reference.layer(index))
                waiting |= {forward_pass: forward_pass.switch() for forward_pass, at in waiting.items() if at == index}


def _forget_longest_sequence(side: LayerwiseModel) -> None:
    """Reset dynamic RoPE, which remembers the longest sequence until a short one comes."""
    (padded,) = padded_batches_of(Batch.of([0]), side.device, together=False)
    forward_pass = Pass(side, padded, is_fed=False)
    forward_pass.switch()
    forward_pass.throw()
