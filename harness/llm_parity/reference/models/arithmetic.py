"""The same-dtype reference's arithmetic: what an honest engine does in a given dtype and format.

Matrix products are summed in float32 and rounded once, as 16-bit kernels do. Unless the CPU has instructions for just
that, the operands are widened first, which is several times faster than emulated 16-bit products.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from llm_parity.checkpoints.schemes.activations import NUDGE, rounded_rows, saturation
from llm_parity.checkpoints.schemes.scheme import Scheme

ANGLE_UNIT = 2.0**-24  # Both sides compute RoPE's angles in float32, so their error grows with the position.
_SLICE = 1 << 21  # A 16-bit matrix is widened in slices that stay in the cache.


def rounding_unit(dtype: torch.dtype) -> float:
    """Return the relative size of one rounding.

    In float32 the order of a long sum outweighs the last rounding, so its unit is that of a sum of 256 terms.
    """
    return float(torch.finfo(dtype).eps / 2) * (16 if dtype == torch.float32 else 1)


def order_spread(dtype: torch.dtype) -> float:
    """Return how much more than the same-dtype reference an honest kernel may err, by summing in another order.

    In 16 bits the sums are exact next to the roundings. In float32 they are all of the error, and oneDNN's order has
    twice the error of MKL's on rows of 576, with more to come on longer ones.
    """
    return 3.0 if dtype == torch.float32 else 1.0


def fp32_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 else torch.float32


def compute_dtype(dtype: torch.dtype, scheme: Scheme | None) -> torch.dtype:
    return getattr(torch, scheme.compute_dtype) if scheme and scheme.compute_dtype else dtype


def is_projection(module: nn.Module) -> bool:
    """Return whether it is a linear module, and no subclass that computes something else."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def matrix_of(module: nn.Module) -> torch.Tensor:
    """Return its matrix, with the outputs first."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def _has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def multiplies_natively(device: torch.device, dtype: torch.dtype, scheme: Scheme | None) -> bool:
    """Return whether a projection needs no widening. oneDNN sums in float32, which cuBLAS does not promise."""
    is_plain = dtype == torch.bfloat16 and scheme is None
    return is_plain and _has_onednn(device) and _has_bfloat16_instructions()


@cache
def _has_bfloat16_instructions() -> bool:
    # The second follows oneDNN's own limit, ONEDNN_MAX_CPU_ISA.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _product(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """On AMD's CPUs, oneDNN takes under half the time of MKL, which torch would use."""
    if rows.numel() and _has_onednn(rows.device):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def speed_up(module: nn.Module) -> None:
    """For a projection of the FP32 reference."""
    module.forward = lambda rows: _product(rows, matrix_of(module), module.bias)


def keep_scores_in_float64(module: nn.Module) -> None:
    """For attention in the float64 reference, where transformers asks for a softmax in float32.

    ALiBi adds hundreds to each score. Both references would round that sum alike, and the noise floor would miss it.
    """
    forward = module.forward

    def unrounded(*args: Any, **options: Any) -> Any:
        with _SoftmaxBeforeCast():
            return forward(*args, **options)

    module.forward = unrounded


class _SoftmaxBeforeCast(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is nn.functional.softmax and options.get("dtype") == torch.float32:
            return function(*args, **options | {"dtype": torch.float64}).float()
        return function(*args, **options)


def imitate(module: nn.Module, dtype: torch.dtype, scheme: Scheme | None = None) -> None:
    module.forward = partial(_project, module, dtype, scheme)


def _project(module: nn.Module, dtype: torch.dtype, scheme: Scheme | None, rows: torch.Tensor) -> torch.Tensor:
    inner, weight = compute_dtype(dtype, scheme), matrix_of(module)
    if weight.dtype == dtype and multiplies_natively(rows.device, dtype, scheme):
        return _product(rows.to(dtype), weight, module.bias)
    values = inputs = rows.to(inner).float()
    if scheme and scheme.activations:
        values = rounded_rows(scheme.activations, inputs, -NUDGE)
    rows_at_once = len(weight) if weight.dtype == torch.float32 else max(1, _SLICE // weight.shape[1])
    # For an engine in float32, the order of these sums is the noise floor. `order_spread` is measured for torch's own.
    multiply = _product if dtype != torch.float32 else nn.functional.linear
    parts = [multiply(values, part.float()) for part in weight.split(rows_at_once)]
    result = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if scheme and scheme.row_scales is not None:
        result += saturation(scheme, inputs, weight, -NUDGE)
    if module.bias is not None:
        result = (result.to(inner).float() if scheme else result) + module.bias.float()
    return result.to(inner).to(dtype)
