"""The values that a checkpoint stands for, one tensor at a time."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from llm_parity.checkpoints.bnb_library import functional
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.errors import SetupError

if TYPE_CHECKING:
    import torch

BNB_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".quant_state.", ".SCB", ".weight_format")
_SCALE_BLOCK = 256


class Weights(Protocol):
    def get(self, name: str) -> torch.Tensor | None:
        """None where there is no such tensor. Quantised values come back in float32."""

    def quantisation(self, name: str) -> str | None:
        """How the tensor is quantised, if it is."""


def is_bnb_state(name: str) -> bool:
    return any(part in name for part in BNB_PARTS)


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

    def quantisation(self, name: str) -> str | None:
        tensors = self.checkpoint.tensors
        if f"{name}.absmax" in tensors:
            return "bnb-4bit"
        return "bnb-int8" if name.endswith(".weight") and name.removesuffix("weight") + "SCB" in tensors else None

    def get(self, name: str, scalars: torch.dtype | None = None) -> torch.Tensor | None:
        """`scalars` rounds the offset of doubly quantised scales, as an engine that loads it in the model's dtype."""
        checkpoint = self.checkpoint
        if name not in checkpoint.tensors:
            return None
        stored, kind = checkpoint.read(name), self.quantisation(name)
        if kind == "bnb-int8":
            return stored.float() * (checkpoint.read(name.removesuffix("weight") + "SCB").float()[:, None] / 127)
        if kind == "bnb-4bit":
            parts = {key: checkpoint.read(key) for key in self._states[name]}
            state = functional().QuantState.from_dict(parts, device="cpu")
            if scalars and state.nested:
                state.offset = state.offset.to(scalars).float()
            return _dequantise(stored, state)
        if not stored.is_floating_point() and name.endswith(".weight"):
            raise SetupError(f"{name} is quantised, and its state is not in the files. Export the checkpoint again.")
        return stored


class InflightWeights:
    """What an engine gets by quantising to NF4 as it loads: doubly quantised, and each rank's shard alone."""

    def __init__(self, checkpoint: Checkpoint, ranks: int, on_gpu: bool = False) -> None:
        self._checkpoint, self._ranks, self._on_gpu = checkpoint, ranks, on_gpu

    def quantisation(self, name: str) -> str | None:
        return "bnb-4bit" if is_projection(self._checkpoint, name) else None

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
    """The block scales after their own quantising to 8 bits.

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
    """Whether this is the matrix of a linear layer within the stack, as LoRA adapts and BNB quantises."""
    return checkpoint.layout is not None and name in checkpoint.layout.projections


def is_transposed(checkpoint: Checkpoint, name: str) -> bool:
    """GPT-2's projections are stored input first, unless they are quantised."""
    return checkpoint.layout is not None and name in checkpoint.layout.transposed


def _dequantise(packed: torch.Tensor, state: Any) -> torch.Tensor:
    import torch

    state.dtype = torch.float32
    return functional().dequantize_4bit(packed.view(torch.uint8).reshape(-1, 1), state)
