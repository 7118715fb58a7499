"""The settings that make an architecture small, and keep each kind of layer that it has."""

import re

from transformers import AutoConfig

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW = 48  # Shorter than most prompts, so that it matters.

# Each of these goes to every config that has it.
_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 512,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 64,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 64,
    "num_nextn_predict_layers": 0,
}
_EXPERTS = {
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "shared_intermediate_size": 128,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# vLLM's kernel for CPUs needs the latent of 512 + 64 that most configs have by default.
_LATENT_ATTENTION = {"num_key_value_heads": 4, "q_lora_rank": 128}
# No tower runs, so it only has to be small.
_TOWER = {"hidden_size": 64, "embed_dim": 64, "intermediate_size": 128, "out_hidden_size": 256, "head_dim": 32}
_TOWER |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2)
_TOWER |= dict.fromkeys(("num_hidden_layers", "depth", "conf_num_hidden_layers"), 1)

_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 64}
_BOTH_WINDOWS = {"layer_types": [_SLIDING, _FULL, _SLIDING, _FULL]}
_LFM2 = {"layer_types": ["conv", _FULL, "conv", _FULL], "conv_dim": 256, "block_dim": 256}
_GROUPED_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HALF_ROTATED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
_OWN = {
    "gemma4": {"vision_config": {"model_type": "gemma4_vision"} | _TOWER},
    "gemma4_unified": {"vision_config": {"model_type": "gemma4_unified_vision"}},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}
    | {"global_attn_every_n_layers": 2},
    "axk1": _GROUPED_ROUTING | {"first_k_dense_replace": 0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _GROUPED_ROUTING,
    "deepseek_v32": _GROUPED_ROUTING,
    "deepseek_v4": {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "num_key_value_heads": 1, "head_dim": 512},
    "ernie4_5_moe": {"moe_k": 2, "moe_num_experts": 8, "moe_layer_end_index": 3},
    "falcon": {"ffn_hidden_size": 1024},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 512},
    "gemma3_text": _BOTH_WINDOWS,
    "gemma3n_text": _BOTH_WINDOWS | {"num_kv_shared_layers": 2},
    "gemma4_text": _BOTH_WINDOWS | {"global_head_dim": 128, "num_experts": None},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": _GROUPED_ROUTING | {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False, "rope_parameters": _HALF_ROTATED},
    "glm4v_text": {"rope_parameters": _HALF_ROTATED, "attention_bias": True},
    "glm_ocr_text": {"rope_parameters": _HALF_ROTATED},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gptj": {"rotary_dim": 32},
    "granitemoehybrid": _MAMBA2 | {"layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR]},
    "hunyuan_v1_moe": {"moe_topk": 2},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "inkling_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 64},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2, "mamba_dt_rank": 16},
    "kimi_linear": {"linear_num_heads": 2, "layer_types": [_LINEAR, _LINEAR, _LINEAR, _FULL], "q_lora_rank": None},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llama4_text": {"intermediate_size_mlp": 512, "num_experts_per_tok": 1},
    "longcat_flash": {"num_layers": 2, "ffn_hidden_size": 512, "expert_ffn_hidden_size": 128, "zero_expert_num": 0}
    | {"moe_topk": 2, "mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 64, "chunk_size": 64},
    "mimo_v2_flash": {"head_dim": 192, "hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1]}
    | {"layernorm_epsilon": 1e-5, "sliding_window_size": WINDOW, "swa_head_dim": 192, "swa_v_head_dim": 128}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "add_swa_attention_sink_bias": True}
    | _GROUPED_ROUTING,
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 1, "moe_shared_expert_intermediate_size": 128},
    "olmo_hybrid": {"linear_num_key_heads": 4},
    "opt": {"ffn_dim": 512, "word_embed_proj_dim": 256},
    "phi3": {"original_max_position_embeddings": 2048},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "mamba", "hybrid"], "num_key_value_heads": 4}
    | {"attention_head_dim": 128},
}
# The sections of multimodal RoPE add up to half of a head of 128.
_WIDE_HEADS = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def settings_for(model_type):
    usual = AutoConfig.for_model(model_type)
    if "text_config" not in usual.sub_configs:
        return _of_text(usual)
    parts = {name: part for name in usual.sub_configs if (part := getattr(usual, name)) is not None}
    settings = {name: {"model_type": part.model_type} | _where_stored(part, _TOWER) for name, part in parts.items()}
    settings["text_config"] = {"model_type": usual.text_config.model_type} | _of_text(usual.text_config)
    for name, own in _OWN.get(model_type, {}).items():
        settings[name] = settings.get(name, {}) | own if isinstance(own, dict) else own
    return settings


def _of_text(usual):
    stored, settings = usual.to_dict(), _where_stored(usual, _SIZES | _EXPERTS | _DELTA_NET)
    # Where a multiplier is one, an engine that ignored it would pass.
    settings |= {name: 0.75 for name, value in stored.items() if name.endswith("_multiplier") and value == 1.0}
    if stored.get("sliding_window"):
        settings["sliding_window"] = WINDOW
    if "kv_lora_rank" in stored:
        settings |= _LATENT_ATTENTION
    if "original_max_position_embeddings" in (stored.get("rope_parameters") or {}):
        del settings["max_position_embeddings"]  # Scaled RoPE is worked out from it.
    if re.search(r"qwen.*_vl|glm4v|glm_ocr|paddle|ernie4_5_vl", usual.model_type):
        settings |= _where_stored(usual, _WIDE_HEADS)
    return settings | _OWN.get(usual.model_type, {})


def _where_stored(config, wanted):
    """Some configs keep a usual name only as an alias, and some work a size out from the others."""
    stored = config.to_dict()
    named = {config.attribute_map.get(name, name): value for name, value in wanted.items()}
    return {name: value for name, value in named.items() if name in stored}
