"""Lets vLLM's CPU build choose some of its kernels for GPUs, which then run in Triton's interpreter.

Its own kernels for 4-bit weights and for FP8 need AVX-512, and these run on any CPU.
"""

from unittest import mock


def offer_triton_kernels():
    _for_4_bits()
    _for_fp8_caches()
    _for_fp8_experts()
    _for_fp8_blocks()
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


def _for_fp8_experts():
    """The products are Triton's. The small CUDA operators around them are written in torch."""
    import torch
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8

    def quantise(rows, scale=None, use_per_token_if_dynamic=False, **unused):
        if scale is None:
            largest = rows.float().abs().amax(1, keepdim=True).clamp_min(1e-10)
            scale = (largest if use_per_token_if_dynamic else largest.max().view(1)) / 448
        return (rows.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def activate_and_quantise(rows, group_size, **unused):
        gate, up = rows.float().chunk(2, 1)
        codes, scales = quantise((torch.nn.functional.silu(gate) * up).view(-1, group_size), None, True)
        return codes.view(gate.shape), scales.view(len(rows), -1)

    def sort_into_blocks(chosen, count, block_size, sorted_rows, experts, total, *unused):
        end = 0
        sorted_rows.fill_(chosen.numel())
        for expert in range(count):
            rows = (chosen.flatten() == expert).nonzero()[:, 0]
            sorted_rows[end : end + len(rows)] = rows
            start, end = end, end + -(-len(rows) // block_size) * block_size
            experts[start // block_size : end // block_size] = expert
        total.fill_(end)

    ops.scaled_fp8_quant, ops.moe_align_block_size = quantise, sort_into_blocks
    ops.silu_and_mul_per_block_quant = activate_and_quantise
    ops.moe_sum = lambda rows, output, *unused: output.copy_(rows.float().sum(1))
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    TritonExperts._supports_quant_scheme = staticmethod(lambda weights, activations: True)
    fp8._get_priority_backends = lambda *config: sorted(fp8.Fp8MoeBackend, key=lambda kind: kind.name != "TRITON")


def _for_fp8_blocks():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.scaled_mm.triton import TritonFp8BlockScaledMMKernel
    from vllm.platforms import current_platform

    TritonFp8BlockScaledMMKernel.is_supported = classmethod(lambda cls, capability=None: (True, None))
    linear._POSSIBLE_FP8_BLOCK_KERNELS[current_platform._enum] = [TritonFp8BlockScaledMMKernel]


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
