"""What vLLM's kernels declare of their arithmetic, or show on a few values. A class's name is only for the reader."""

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..errors import describe
from ..probes.messages import DeclaredArithmetic, KernelInfo
from .versions import cpu_operators

_EXACT_CACHES = ("auto", "bfloat16", "float16")
_MATRIX_PRODUCT = re.compile(r"mm\b|linear|gemm")


def kernel_of(module: Any) -> KernelInfo | None:
    """Return None for a module that is not quantised. One that cannot be made out does not stop the other probes."""
    try:
        if hasattr(module, "impl") and hasattr(module, "kv_cache_dtype"):
            return _of_attention(module)
        method = getattr(module, "quant_method", None)
        if method is None or _is_unquantised(method):
            return None
        return _of_experts(module) if is_routed_experts(module) else _of_matrix(module)
    except Exception as error:
        traceback.print_exc()
        return KernelInfo(f"of {type(module).__name__} ({describe(error)})", "unknown")


def is_routed_experts(module: Any) -> bool:
    names = (name for name, _ in module.named_parameters(recurse=False))
    return hasattr(module, "quant_method") and (
        hasattr(module, "w2_weight") or any(name.startswith("w2_") for name in names)
    )


def _is_unquantised(method: Any) -> bool:
    return any("Unquantized" in kind.__name__ for kind in type(method).__mro__)


def _of_matrix(module: Any) -> KernelInfo | None:
    """The harness tells its arithmetic from its answers to a few rows."""
    if hasattr(module, "router"):  # It only passes on what its experts have.
        return None
    owner = getattr(module, "scheme", None) or module.quant_method
    held = (value for name, value in vars(owner).items() if hasattr(value, "apply_weights"))
    return KernelInfo(type(next(held, owner)).__name__, "roughly")


def _of_experts(module: Any) -> KernelInfo | None:
    method = module.quant_method
    kernel = getattr(getattr(method, "moe_kernel", None), "fused_experts", None) or method
    config = getattr(method, "moe_quant_config", None) or method.get_fused_moe_quant_config(module)
    arithmetic: DeclaredArithmetic
    rounded_to = None if config is None else config.quant_dtype
    if rounded_to is None:
        arithmetic = "roughly" if config is None else "weights-only"
    elif rounded_to == torch.int8:
        arithmetic = "roughly-int8"
    elif "fp8" in str(rounded_to) or "float8" in str(rounded_to):
        arithmetic = "power-of-two" if config.block_shape and _are_powers_of_two(config.w1_scale) else "roughly-fp8"
    else:
        arithmetic = "unknown"
    return KernelInfo(type(kernel).__name__, arithmetic, is_experts=True)


def _are_powers_of_two(scales: torch.Tensor) -> bool:
    """DeepGEMM may keep nothing but their exponents."""
    return not scales.is_floating_point() or bool((scales.float().frexp().mantissa == 0.5).all())


def _of_attention(module: Any) -> KernelInfo | None:
    if module.kv_cache_dtype in _EXACT_CACHES:
        return None
    arithmetic: DeclaredArithmetic
    # With queries in FP8, the kernel rounds its probabilities too. Latent attention caches what keys are made from.
    if getattr(module, "query_quant", None) is not None or hasattr(module, "kv_lora_rank"):
        arithmetic = "roughly"
    elif module.attn_backend.get_name() == "CPU_ATTN" and _cpu_cache_truncates():
        arithmetic = "truncating"
    else:
        arithmetic = "exact"
    return KernelInfo(type(module.impl).__name__, arithmetic, kv_dtype=module.kv_cache_dtype)


@functools.cache
def _cpu_cache_truncates() -> bool:
    """In FP8, 1.1 is nearest to 1.125, and truncated it is 1."""
    ops = cpu_operators()
    rows, caches = torch.full((1, 1, 64), 1.1, dtype=torch.bfloat16), torch.zeros(2, 1, 1, 32, 64, dtype=torch.uint8)
    ops.cpu_attn_reshape_and_cache(rows, rows, *caches, torch.arange(1), "vec", kv_cache_dtype="fp8")
    return bool(caches.view(torch.float8_e4m3fn).float().max() == 1)


def build_truncates(dtype: torch.dtype, device: torch.device) -> bool:
    """CPU kernels without an instruction for it truncate as they write bfloat16. One of them speaks for all."""
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    rows = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact = rows.float() * rows.float().square().mean(1, keepdim=True).rsqrt()
    normed = torch.empty_like(rows)
    torch.ops._C.rms_norm(normed, rows, torch.ones(64, dtype=dtype), 0.0)
    return bool((normed.float().abs() <= exact.abs()).float().mean() > 0.9)


class CompiledKernels(TorchFunctionMode):
    """Sees each operator that is not torch's own. Matrix products come from libraries, which round to nearest."""

    def __init__(self, see: Callable[[], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", "aten::")
        if not name.startswith("aten::") and ("scaled" in name or not _MATRIX_PRODUCT.search(name)):
            self._see()
        return function(*args, **(kwargs or {}))
