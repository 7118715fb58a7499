"""Names the kernel that vLLM chose for a quantised module."""

from __future__ import annotations

import functools
from typing import Any

import torch

_EXACT_CACHES = ("auto", "bfloat16", "float16")


def kernel_of(module: Any) -> dict[str, Any]:
    """Empty for a module that is not quantised. A class that can compute in several ways gets a word for the way."""
    if hasattr(module, "impl") and hasattr(module, "kv_cache_dtype"):
        name, cache = type(module.impl).__name__, module.kv_cache_dtype
        if cache in _EXACT_CACHES:
            return {}
        return {
            "kernel": f"{name} truncating" if name.startswith("CPU") and _cache_truncates() else name,
            "cache": cache,
        }
    method = getattr(module, "quant_method", None)
    if method is None or "Unquantized" in type(method).__name__ or hasattr(module, "router"):
        return {}
    owner = getattr(module, "scheme", None) or method
    kernel = getattr(owner, "kernel", None) or getattr(owner, "fp8_linear", None) or owner
    return {"kernel": " ".join([type(kernel).__name__, *_ways(module, kernel)])}


def _ways(module: Any, kernel: Any) -> list[str]:
    method = getattr(getattr(kernel, "linear_method", None), "__name__", "")
    rounder = getattr(kernel, "quant_fp8", None)
    config: Any = getattr(kernel, "config", None)
    given = getattr(config, "act_type", None)
    ways = {
        "sgl": method.endswith("sgl"),
        "saturating": method.endswith("onednn")
        and _onednn_saturates(module.params_dtype, config.is_static_input_scheme, not config.input_symmetric),
        "int8-input": getattr(module, "use_w4a8", False),
        "8-bit-input": (given and given.itemsize == 1) or getattr(kernel, "marlin_input_dtype", None),
        "by-batch": rounder is not None and not rounder.static and rounder.group_shape.is_per_tensor(),
    }
    return [way for way, applies in ways.items() if applies]


@functools.cache
def _onednn_saturates(dtype: torch.dtype, is_static: bool, has_zero_point: bool) -> bool:
    """It does on x86 without VNNI, but not in the fallback for a fixed scale and 16 bits. So this tries it."""
    from vllm import _custom_ops as ops

    largest, output = torch.full((64, 64), 127, dtype=torch.int8), torch.empty(64, 64, dtype=dtype)
    scales = torch.full((64, 1), 1 / 127)  # The handler points to them, and does not keep them alive.
    zero = torch.zeros(1, dtype=torch.int32) if is_static and has_zero_point else None
    handler = ops.create_onednn_scaled_mm(largest.t(), scales, dtype, not is_static, zero is not None, 1)
    ops.onednn_scaled_mm(handler, largest, output, scales[0] if is_static else scales, zero, None, None)
    return bool(output[0, 0] < 0.9 * 64)


@functools.cache
def _cache_truncates() -> bool:
    """In FP8, 1.1 is nearest to 1.125, and cut off it is 1."""
    from vllm import _custom_ops as ops

    rows, caches = torch.full((1, 1, 64), 1.1, dtype=torch.bfloat16), torch.zeros(2, 1, 1, 32, 64, dtype=torch.uint8)
    ops.cpu_attn_reshape_and_cache(rows, rows, *caches, torch.arange(1), "vec", kv_cache_dtype="fp8")
    return bool(caches.view(torch.float8_e4m3fn).float().max() == 1)
