"""A quantised model's weights and KV cache, as the kernels that an engine chose hold them."""

import re
from dataclasses import replace

import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes import rounding
from llm_parity.checkpoints.schemes.keys import part_of
from llm_parity.checkpoints.schemes.scheme import CACHES, Activations, Grid, Scheme
from llm_parity.checkpoints.weights import FileWeights, is_transposed
from llm_parity.records.coverage import Kernel

Caches = dict[str, tuple[Activations, Activations]]
"""For each attention block, how its keys and its values are rounded."""


class KernelWeights(FileWeights):
    def __init__(self, checkpoint: Checkpoint, kernels: tuple[Kernel, ...], in_flight: Scheme | None) -> None:
        super().__init__(checkpoint)
        self._kernels = {tensor: kernel for kernel in kernels for tensor in kernel.tensors}
        self._in_flight = in_flight

    def quantisation(self, name: str) -> Scheme | None:
        kernel = self._kernels.get(name)
        scheme = super().quantisation(name) or (self._in_flight if kernel else None)
        if scheme is None or kernel is None or scheme.grid is None:
            return scheme
        activations = scheme.activations
        if kernel.arithmetic == "roughly-int8":
            activations = Activations(Grid("int", 8))
        elif kernel.arithmetic == "weights-only" or activations is None:
            activations = None
        else:
            activations = replace(activations, is_exact=kernel.arithmetic in ("exact", "saturating"))
            if activations.is_static and activations.grid.is_symmetric:  # Joined projections share the largest.
                scales = (self.scalar(part_of(tensor, "input_scale")) for tensor in kernel.tensors)
                activations = replace(activations, scale=max(filter(None, scales), default=activations.scale))
            if kernel.arithmetic == "saturating" and part_of(name, "weight_scale") in self.checkpoint.tensors:
                row_scales = self.checkpoint.read(part_of(name, "weight_scale")).float().reshape(-1, 1)
                return replace(scheme, activations=replace(activations, saturates=True), row_scales=row_scales)
        return replace(scheme, activations=activations)

    def get(self, name: str, scalars: torch.dtype | None = None) -> torch.Tensor | None:
        values, kernel, scheme = super().get(name, scalars), self._kernels.get(name), self.quantisation(name)
        if values is None or kernel is None or scheme is None or (grid := scheme.grid) is None:
            return values
        if self._in_flight and is_transposed(self.checkpoint, name):
            values = values.T
        if grid.rows == 0 and grid.kind == "e4m3" and (self._in_flight or kernel.arithmetic != "weights-only"):
            scale = max(self._whole_scale(tensor, grid) for tensor in kernel.tensors)  # They are rounded to one.
            return rounding.codes_of(grid, values.float() / scale) * scale
        return rounding.rounded(grid, values.float()) if self._in_flight else values

    def _whole_scale(self, tensor: str, grid: Grid) -> float:
        if not self._in_flight:
            return self.scalar(part_of(tensor, "weight_scale")) or 1e-30
        return float(self.checkpoint.read(tensor).abs().max().float().clamp_min(1e-30) / rounding.largest(grid))


def caches_of(model: Checkpoint, kernels: tuple[Kernel, ...] | None) -> Caches:
    """Where the engine does not tell its kernels, it is taken to do as the config says, in the coarser way."""
    if model.layout is None:
        return {}
    grids = {
        block: replace(CACHES[kernel.cache], truncates=kernel.arithmetic == "truncating")
        for kernel in kernels or ()
        if kernel.cache in CACHES
        for block in kernel.tensors
    }
    if kernels is None and model.declared and model.declared.cache:
        grids = dict.fromkeys(model.layout.opened, replace(model.declared.cache, truncates=True))

    def rounding_of(block: str, part: str) -> Activations:
        scale = _cache_scale(model, block, part)
        return Activations(grids[block], is_static=True, scale=scale, is_exact=kernels is not None)

    return {block: (rounding_of(block, "k"), rounding_of(block, "v")) for block in grids}


def _cache_scale(model: Checkpoint, block: str, part: str) -> float:
    """Writers put it at several places within the block."""
    within = re.compile(rf"\.{re.escape(re.sub(r'^.*?[.](?=[0-9]+[.])', '', block))}\.(\w+\.)?({part}|kv)_scale$")
    return next((FileWeights(model).scalar(name) for name in model.tensors if within.search(name)), None) or 1.0
