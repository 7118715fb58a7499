"""The values that a checkpoint stands for, one tensor at a time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from llm_parity.checkpoints.bnb_library import functional
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes.keys import is_bnb_state, part_of
from llm_parity.checkpoints.schemes.parts import parts_of
from llm_parity.checkpoints.schemes.scheme import BNB_4BIT, BNB_INT8, Scheme
from llm_parity.checkpoints.stored_schemes import is_stored_quantised, matrix_shape, stored_scheme, why_undecodable
from llm_parity.errors import SetupError

if TYPE_CHECKING:
    import torch

_SCALE_BLOCK = 256


class Weights(Protocol):
    def get(self, name: str) -> torch.Tensor | None:
        """Return None where there is no such tensor. Quantised values come back in float32."""

    def quantisation(self, name: str) -> Scheme | None:
        """Return how the tensor is quantised, if it is."""


class FileWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @cached_property
    def _states(self) -> dict[str, list[str]]:
        """The names of the tensors that hold each weight's BNB state."""
        states = defaultdict(list)
        for key in filter(is_bnb_state, self.checkpoint.tensors):
            states[key.rpartition(".weight.")[0] + ".weight"].append(key)
        return states

    def quantisation(self, name: str) -> Scheme | None:
        tensors = self.checkpoint.tensors
        if f"{name}.absmax" in tensors:
            return BNB_4BIT
        if name.endswith(".weight") and name.removesuffix("weight") + "SCB" in tensors:
            return BNB_INT8
        scheme = stored_scheme(self.checkpoint, name)
        if scheme is None or scheme.activations is None or not scheme.activations.is_static:
            return scheme
        scale, zero = (self.scalar(part_of(name, part)) for part in ("input_scale", "input_zero_point"))
        return replace(scheme, activations=replace(scheme.activations, scale=scale, zero=zero or 0.0))

    def get(self, name: str, scalars: torch.dtype | None = None) -> torch.Tensor | None:
        """Return the values.

        `scalars` rounds the offset of doubly quantised scales, as an engine that loads it in the model's dtype.
        """
        checkpoint = self.checkpoint
        if name not in checkpoint.tensors:
            return None
        if scheme := stored_scheme(checkpoint, name):
            return self._decoded(name, scheme)
        stored, scheme = checkpoint.read(name), self.quantisation(name)
        if scheme == BNB_INT8:
            return stored.float() * (checkpoint.read(name.removesuffix("weight") + "SCB").float()[:, None] / 127)
        if scheme == BNB_4BIT:
            parts = {key: checkpoint.read(key) for key in self._states[name]}
            state = functional().QuantState.from_dict(parts, device="cpu")
            if scalars and state.nested:
                state.offset = state.offset.to(scalars).float()
            return _dequantise(stored, state)
        if is_stored_quantised(checkpoint, name) and name.endswith(".weight"):
            raise SetupError(f"{name} is quantised, and the files do not say how. Export the checkpoint again.")
        return stored

    def _decoded(self, name: str, scheme: Scheme) -> torch.Tensor:
        from llm_parity.checkpoints.schemes.decoding import decode

        checkpoint = self.checkpoint
        if problem := why_undecodable(checkpoint, name, scheme):
            raise SetupError(f"{name} cannot be decoded: {problem}. Export the checkpoint again.")
        shape = matrix_shape(checkpoint, name)
        held = {part: key for part in parts_of(scheme, shape) if (key := part_of(name, part)) in checkpoint.tensors}
        try:
            return decode(scheme, shape, {part: checkpoint.read(key) for part, key in held.items()})
        except IndexError:
            raise SetupError(f"{name} has a g_idx with groups that it lacks. Export the checkpoint again.") from None

    def scalar(self, name: str) -> float | None:
        return float(self.checkpoint.read(name).float().max()) if name in self.checkpoint.tensors else None


class InflightWeights:
    """What an engine gets by quantising to NF4 as it loads: doubly quantised, and each rank's shard alone."""

    def __init__(self, checkpoint: Checkpoint, ranks: int, on_gpu: bool = False) -> None:
        self._checkpoint, self._ranks, self._on_gpu = checkpoint, ranks, on_gpu

    def quantisation(self, name: str) -> Scheme | None:
        return BNB_4BIT if is_projection(self._checkpoint, name) else None

    def get(self, name: str) -> torch.Tensor | None:
        import torch

        stored, layout = FileWeights(self._checkpoint).get(name), self._checkpoint.layout
        if stored is None or layout is None or not self.quantisation(name):
            return stored
        ends_an_expert = name in layout.converted and stored.shape[0] == layout.width != stored.shape[1]
        axis = 1 if ends_an_expert or layout.module_name(name).removesuffix(".weight") in layout.last_projections else 0
        shards = (shard.contiguous() for shard in stored.chunk(self._ranks, axis))
        return torch.cat([_dequantise(*self._quantise(shard)) for shard in shards], axis)

    def _quantise(self, shard: torch.Tensor) -> tuple[torch.Tensor, Any]:
        packed, state = functional().quantize_4bit(shard, quant_type="nf4", compress_statistics=not self._on_gpu)
        if self._on_gpu:
            state.absmax = _scales_as_on_cuda(state.absmax)
        return packed, state


def _scales_as_on_cuda(scales: torch.Tensor) -> torch.Tensor:
    """Return the block scales after their own quantising to 8 bits.

    bitsandbytes' CUDA kernel takes the nearest code. Its CPU kernel looks codes up in a table, and now and then gets
    the neighbour, which would look like an altered weight.
    """
    import torch

    codes, offset = functional().create_dynamic_map(), scales.mean()
    blocks = torch.nn.functional.pad(scales - offset, (0, -len(scales) % _SCALE_BLOCK)).view(-1, _SCALE_BLOCK)
    largest = blocks.abs().amax(1, keepdim=True)
    nearest = torch.bucketize(blocks * largest.clamp_min(1e-38).reciprocal(), (codes[:-1] + codes[1:]) / 2)
    return (codes[nearest] * largest).flatten()[: len(scales)] + offset


def is_projection(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether this is the matrix of a linear layer within the stack, as LoRA adapts and BNB quantises."""
    return checkpoint.layout is not None and name in checkpoint.layout.projections


def is_transposed(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether it is stored input first.

    GPT-2's projections are stored input first, unless they are quantised.
    """
    return checkpoint.layout is not None and name in checkpoint.layout.transposed


def _dequantise(packed: torch.Tensor, state: Any) -> torch.Tensor:
    import torch

    state.dtype = torch.float32
    return functional().dequantize_4bit(packed.view(torch.uint8).reshape(-1, 1), state)
