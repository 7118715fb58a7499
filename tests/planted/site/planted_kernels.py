"""Lets vLLM's CPU build choose two of its kernels for GPUs, which then run in Triton's interpreter.

Its own kernels for 4-bit weights and for an FP8 KV cache need AVX-512, and these run on any CPU.
"""

from unittest import mock


def offer_triton_kernels():
    _for_4_bits()
    _for_fp8_caches()
    _convert_fp8_as_gpus_do()


def _for_4_bits():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.mixed_precision import triton_w4a16
    from vllm.platforms import current_platform

    linear._POSSIBLE_KERNELS[current_platform._enum] = [triton_w4a16.TritonW4A16LinearKernel]
    triton_w4a16.current_platform = mock.Mock(**{"is_cuda.return_value": True, "is_rocm.return_value": False})


def _for_fp8_caches():
    import torch
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.ops import triton_reshape_and_cache_flash

    platform = type(current_platform)
    usual = platform.get_attn_backend_cls

    def backend(cls, selected, attn_selector_config, **options):
        if (attn_selector_config.kv_cache_dtype or "").startswith("fp8"):
            return AttentionBackendEnum.TRITON_ATTN.get_path()
        return usual(selected, attn_selector_config, **options)

    platform.get_attn_backend_cls = classmethod(backend)
    triton_reshape_and_cache_flash._is_supported_kv_cache_dtype = lambda dtype: True
    torch.cuda.get_device_capability = lambda device=None: (9, 0)


def _convert_fp8_as_gpus_do():
    """The interpreter rounds ties up, and loses the carry into the exponent."""
    import numpy as np
    import torch
    import triton.language as tl
    from triton.runtime import interpreter

    usual = interpreter._convert_float
    dtypes = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}

    def convert(values, source, target, rounding):
        if source not in dtypes or target not in dtypes:
            return usual(values, source, target, rounding)
        given = torch.from_numpy(np.array(values).reshape(-1)).view(dtypes[source])
        converted = given.to(dtypes[target]).view(torch.uint8).numpy()
        return converted.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)

    interpreter._convert_float = convert
