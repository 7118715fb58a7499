"""What stands in the way of checking some architectures. The engine's own faults are in known-faults.toml."""

NO_ROTARY_KERNEL = {"engine_arg": {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}}
NO_PREFIX_CACHE = {"engine_arg": {"enable_prefix_caching": False}}
NO_PACKED_CONVOLUTION = {"dtype": "float16"}

WORKAROUNDS = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "lfm2", "lfm2_moe", "lfm2_vl"), NO_ROTARY_KERNEL),
    **dict.fromkeys(("falcon_h1", "granitemoehybrid"), NO_PREFIX_CACHE),
    **dict.fromkeys(("falcon_mamba", "jamba", "mamba"), NO_PACKED_CONVOLUTION),
}
"""Options that avoid a known fault of vLLM, so that the rest of the model is checked."""

NOT_CHECKED = {}
