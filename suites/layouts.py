"""Some architectures, filled with SmolLM2's trained weights. Seeded ones have no outliers and no sharp logits."""

import torch

from llm_parity.checkpoints.writer import write_json
from suites.variants import add_head, built, rewrite, shallow

LAYERS = range(4)


def _seeded(shape, mean, spread, seed):
    return (mean + spread * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).bfloat16()


def _biases(table):
    for seed, key in enumerate([key for key in table if key.split(".")[-2] in ("q_proj", "k_proj", "v_proj")]):
        table[key.replace("weight", "bias")] = _seeded(len(table[key]), 0, 0.1, seed)


def _head_norms(table, mean=1):
    for layer in LAYERS:
        for seed, name in enumerate(("q_norm", "k_norm")):
            table[f"model.layers.{layer}.self_attn.{name}.weight"] = _seeded(64, mean, 0.1, seed)


def _gemma(table):
    for key in [key for key in table if "norm" in key]:
        table[key] = table[key] - 1


def _gemma2(table):
    _gemma(table)
    for prefix in (f"model.layers.{layer}" for layer in LAYERS):
        table[f"{prefix}.pre_feedforward_layernorm.weight"] = table[f"{prefix}.post_attention_layernorm.weight"]
        for seed, name in enumerate(("post_attention_layernorm", "post_feedforward_layernorm")):
            table[f"{prefix}.{name}.weight"] = _seeded(576, 1, 0.1, seed)


def _gemma3(table):
    _gemma2(table)
    _head_norms(table, mean=0)


def _phi3(table):
    add_head(table)
    for prefix in (f"model.layers.{layer}" for layer in LAYERS):
        for joined, parts in (
            ("self_attn.qkv", "self_attn.q self_attn.k self_attn.v"),
            ("mlp.gate_up", "mlp.gate mlp.up"),
        ):
            table[f"{prefix}.{joined}_proj.weight"] = torch.cat(
                [table.pop(f"{prefix}.{p}_proj.weight") for p in parts.split()]
            )


def _mixtral(table):
    add_head(table)
    for layer in LAYERS:
        moe = f"model.layers.{layer}.block_sparse_moe"
        table[f"{moe}.gate.weight"] = _seeded((4, 576), 0, 0.1, layer)
        for name, part, axis in (("w1", "gate", 0), ("w3", "up", 0), ("w2", "down", 1)):
            for expert, piece in enumerate(table.pop(f"model.layers.{layer}.mlp.{part}_proj.weight").chunk(4, axis)):
                table[f"{moe}.experts.{expert}.{name}.weight"] = piece


_WINDOWS = {"sliding_window": 48, "query_pre_attn_scalar": 64}
LAYOUTS = {
    "mistral": ("Mistral", None, {"sliding_window": 48}),
    "qwen2": ("Qwen2", _biases, {}),
    "qwen3": ("Qwen3", _head_norms, {}),
    "gemma": ("Gemma", _gemma, {"hidden_act": "gelu_pytorch_tanh"}),
    "gemma2": ("Gemma2", _gemma2, {**_WINDOWS, "hidden_act": "gelu_pytorch_tanh", "attn_logit_softcapping": 10.0}),
    "gemma3_text": ("Gemma3", _gemma3, {**_WINDOWS, "sliding_window_pattern": 2}),
    "phi3": (
        "Phi3",
        _phi3,
        {"tie_word_embeddings": False, "pad_token_id": 0, "original_max_position_embeddings": 8192},
    ),
    "mixtral": ("Mixtral", _mixtral, {"tie_word_embeddings": False, "num_local_experts": 4, "intermediate_size": 384}),
    "granite": ("Granite", None, {"attention_multiplier": 0.125}),
}


def in_layout(model_type):
    name, change, settings = LAYOUTS[model_type]
    config = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"], "head_dim": 64, **settings}

    def build(folder):
        rewrite(shallow(), folder, change, config)
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"})

    return built(model_type, build, shallow())
