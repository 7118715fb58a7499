"""What stands in the way of checking some architectures. The engine's own faults are in known-faults.toml."""

from suites.architectures.settings import WINDOW

NO_ROTARY_KERNEL = {"engine_arg": {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}}
NO_PREFIX_CACHE = {"engine_arg": {"enable_prefix_caching": False}}
SHORTER_WINDOW = {"engine_arg": {"hf_overrides": {"sliding_window": WINDOW - 1}}}
ONE_IMAGE = {"engine_arg": {"limit_mm_per_prompt": {"image": 1}}}
"""vLLM tiles each of several images for LLaVA-OneVision, and transformers none."""
LATENT_EPSILON = {"rms_norm_eps": 1e-6}
"""transformers' latent norms always have this one, and vLLM's have the config's. Only float32 shows the difference."""

WORKAROUNDS = {
    **dict.fromkeys(("cohere2", "cohere2_moe"), SHORTER_WINDOW),
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "lfm2", "lfm2_moe", "lfm2_vl", "axk1"),
        NO_ROTARY_KERNEL,
    ),
    **dict.fromkeys(("falcon_h1", "granitemoehybrid", "zamba2"), NO_PREFIX_CACHE),
}
"""Options that avoid a known fault of vLLM, so that the rest of the model is checked."""

_NOT_CAUSAL = "Its tokens see later ones, so the reference cannot be teacher-forced."
_NO_SMALL_CONFIG = "The suite has no small config of its tower that both sides accept."
NOT_CHECKED = {
    **dict.fromkeys(("diffusion_gemma", "hrm_text"), _NOT_CAUSAL),
    "paligemma": "It is checked on prompts with images only.",
    **dict.fromkeys(("cohere_compass", "cosmos3_edge", "emu3", "ernie4_5_vl_moe", "glm5_next"), _NO_SMALL_CONFIG),
    **dict.fromkeys(("granite4_vision", "hunyuan_vl", "minimax_m3_vl", "muse_glimmer"), _NO_SMALL_CONFIG),
    **dict.fromkeys(("nemotron_h_omni", "qianfan_ocr", "step3p7"), _NO_SMALL_CONFIG),
    "blip-2": "transformers does not run it without an image.",
    "gemma3n": "Its tower needs the package timm. `gemma3n_text` is its language model.",
    "inkling_mm_model": "Its tower needs the package scipy.",
    "inkling_text": "vLLM wants the special tokens of its own tokenizer, which the seeded model lacks.",
    "shieldgemma2": "It classifies images, and writes no text.",
}
