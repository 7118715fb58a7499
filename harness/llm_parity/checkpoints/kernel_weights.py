"""A quantised model's weights and KV cache, as the kernels that an engine chose hold them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes import rounding
from llm_parity.checkpoints.schemes.keys import part_of
from llm_parity.checkpoints.schemes.scheme import CACHES, Activations, Grid, Scheme
from llm_parity.checkpoints.weights import FileWeights, is_transposed
from llm_parity.records.coverage import Kernel
from llm_parity.records.trace import Operand

Caches = dict[str, dict[Operand, Activations]]
"""For each attention block, how its operands are rounded."""
_IN_8_BITS = {"roughly-int8": Grid("int", 8), "roughly-fp8": Grid("e4m3", 8)}


class KernelWeights(FileWeights):
    def __init__(self, checkpoint: Checkpoint, kernels: tuple[Kernel, ...], in_flight: Scheme | None) -> None:
        super().__init__(checkpoint)
        self._kernels = {tensor: kernel for kernel in kernels for tensor in kernel.tensors}
        self._in_flight = in_flight
        self._banks: dict[str, list[str]] = defaultdict(list)
        """The experts' tensors, by the parameter that they go into."""
        of_experts = {kernel.experts: kernel for kernel in kernels if kernel.experts}
        for name, parameter in checkpoint.layout.parameters.items() if checkpoint.layout and of_experts else ():
            if (kernel := of_experts.get(parameter.rpartition(".")[0])) and "bias" not in name:
                self._kernels[name] = kernel
                self._banks[parameter].append(name)
        self._input_scales: dict[str, float | None] = {}

    @property
    def tensors(self) -> list[str]:
        """Those that the kernels compute with."""
        return list(self._kernels)

    def _sharing_an_input(self, name: str) -> Sequence[str]:
        layout = self.checkpoint.layout
        return (
            self._banks[layout.parameters[name]]
            if layout and self._kernels[name].experts
            else self._kernels[name].tensors
        )

    def _joined_with(self, name: str) -> Sequence[str]:
        """Return the tensors that are fused with this one.

        Each expert's gate and up projections are joined apart from the other experts'.
        """
        expert = name.rsplit(".", 2)[0] + "." if self._kernels[name].experts else ""
        return [other for other in self._sharing_an_input(name) if other.startswith(expert)]

    def _input_scale(self, name: str) -> float | None:
        """Return the static input scale. Fused projections share the largest."""
        tensors = self._sharing_an_input(name)
        if tensors[0] not in self._input_scales:
            scales = (self.scalar(part_of(tensor, "input_scale")) for tensor in tensors)
            self._input_scales[tensors[0]] = max(filter(None, scales), default=None)
        return self._input_scales[tensors[0]]

    def quantisation(self, name: str) -> Scheme | None:
        kernel = self._kernels.get(name)
        scheme = super().quantisation(name) or (self._in_flight if kernel else None)
        if scheme is None or kernel is None or scheme.grid is None:
            return scheme
        activations, arithmetic = scheme.activations, kernel.arithmetic
        is_as_declared = (
            kernel.experts
            and activations
            and activations.grid.kind == _IN_8_BITS.get(arithmetic, activations.grid).kind
        )
        if arithmetic in _IN_8_BITS and not is_as_declared:
            return replace(scheme, activations=Activations(_IN_8_BITS[arithmetic]))
        if arithmetic == "weights-only" or activations is None:
            return replace(scheme, activations=None)
        is_exact = arithmetic in ("exact", "saturating", "power-of-two") and not kernel.experts
        grid = replace(activations.grid, power_of_two=arithmetic == "power-of-two")
        activations = replace(activations, grid=grid, is_exact=is_exact)
        if activations.is_static and activations.grid.is_symmetric:
            activations = replace(activations, scale=self._input_scale(name) or activations.scale)
        if arithmetic == "saturating" and part_of(name, "weight_scale") in self.checkpoint.tensors:
            row_scales = self.checkpoint.read(part_of(name, "weight_scale")).float().reshape(-1, 1)
            return replace(scheme, activations=replace(activations, saturates=True), row_scales=row_scales)
        return replace(scheme, activations=activations)

    def get(self, name: str, scalars: torch.dtype | None = None) -> torch.Tensor | None:
        values, kernel, scheme = super().get(name, scalars), self._kernels.get(name), self.quantisation(name)
        if values is None or kernel is None or scheme is None or (grid := scheme.grid) is None:
            return values
        if self._in_flight and is_transposed(self.checkpoint, name):
            values = values.T
        if kernel.arithmetic == "power-of-two" and values.ndim == 2:
            return rounding.rounded(replace(grid, power_of_two=True), values.float())
        shares_a_scale = self._in_flight or kernel.experts or kernel.arithmetic != "weights-only"
        if grid.rows == 0 and grid.kind == "e4m3" and shares_a_scale:
            scale = max(
                self._whole_scale(tensor, grid) for tensor in self._joined_with(name)
            )  # They are rounded to one.
            return rounding.codes_of(grid, values.float() / scale) * scale
        return rounding.rounded(grid, values.float()) if self._in_flight else values

    def _whole_scale(self, tensor: str, grid: Grid) -> float:
        if not self._in_flight:
            return self.scalar(part_of(tensor, "weight_scale")) or 1e-30
        return float(self.checkpoint.read(tensor).abs().max().float().clamp_min(1e-30) / rounding.largest(grid))


def caches_of(model: Checkpoint, kernels: tuple[Kernel, ...] | None) -> Caches:
    """Return how each KV cache is quantised.

    Where the engine does not tell its kernels, it is taken to do as the config says, in the coarser way.
    """
    if model.layout is None:
        return {}
    grids = {
        block: replace(CACHES[kernel.cache], truncates=kernel.arithmetic == "truncating")
        for kernel in kernels or ()
        if kernel.cache in CACHES
        for block in kernel.tensors
    }
    if kernels is None and model.declared and model.declared.cache:
        grids = dict.fromkeys(model.layout.blocks_with_qkv_taps, replace(model.declared.cache, truncates=True))

    rough = {
        block for kernel in kernels or () if kernel.cache and kernel.arithmetic == "roughly" for block in kernel.tensors
    }

    def rounding_of(block: str) -> dict[Operand, Activations]:
        how = Activations(grids[block], is_static=True, is_exact=kernels is not None and block not in rough)
        keys, values = (replace(how, scale=_cache_scale(model, block, part)) for part in "kv")
        return {"queries": keys, "keys": keys, "values": values} if block in rough else {"keys": keys, "values": values}

    return {block: rounding_of(block) for block in grids}


def _cache_scale(model: Checkpoint, block: str, part: str) -> float:
    """Return the cache's scale. Writers put it at several places within the block."""
    within = re.compile(rf"\.{re.escape(re.sub(r'^.*?[.](?=[0-9]+[.])', '', block))}\.(\w+\.)?({part}|kv)_scale$")
    return next((FileWeights(model).scalar(name) for name in model.tensors if within.search(name)), None) or 1.0
