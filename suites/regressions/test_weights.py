"""Reported faults of loading weights and reading the config."""

import argparse

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.writer import copy_small_files
from suites.findings import said
from suites.layouts import in_layout
from suites.variants import SMOL, edit_json, rewrite, with_files


@pytest.mark.parametrize("tensor", ["model.layers.11.mlp.down_proj.weight", "model.layers.5.self_attn.k_proj.weight"])
def test_a_missing_tensor_is_named(check, tmp_path, tensor):
    """vllm#57108. What the engine makes of it depends on what its memory held."""
    result = check(rewrite(SMOL, tmp_path, lambda table: table.pop(tensor)), expect=("diverged", "gibberish"))
    assert tensor in said(result, "tensor-missing", "error")
    assert result.first_fault == tensor.rsplit(".", 2)[0]


def test_norm_epsilon_is_taken_from_the_config(check, small, tmp_path):
    """llama.cpp#2374."""
    edit_json(with_files(small, tmp_path) / "config.json", rms_norm_eps=1e-2)
    check(tmp_path)


def test_head_size_is_taken_from_the_config(check, small, tmp_path):
    """tgi#2254. Six heads of 64 do not make the hidden size."""

    def fewer_heads(table):
        for key, tensor in table.items():
            rows = {"q_proj": 384, "k_proj": 128, "v_proj": 128}.get(key.split(".")[-2])
            table[key] = tensor[:, :384] if "o_proj" in key else tensor[:rows]

    check(rewrite(small, tmp_path, fewer_heads, {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}))


def test_attention_bias_is_taken_from_the_config(check, small, tmp_path):
    """vllm#3767."""

    def biases(table):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in table if "self_attn" in key]:
            table[key.replace("weight", "bias")] = (0.2 * torch.randn(len(table[key]), generator=generator)).bfloat16()

    check(rewrite(small, tmp_path, biases, {"attention_bias": True}))


def test_soft_capping_is_taken_from_the_config(check):
    """sglang#33915."""
    check(in_layout("gemma2"))


@pytest.mark.parametrize("how", ["renamed", "fused"])
def test_keys_that_a_loader_may_skip_are_named(check, small, tmp_path, how):
    """sglang#38618 and #33245."""

    def change(table):
        gate, up = (table.pop(f"model.layers.1.mlp.{name}_proj.weight") for name in ("gate", "up"))
        if how == "fused":
            table["model.layers.1.mlp.gate_up_proj.weight"] = torch.cat([gate, up])
        else:
            table |= {"model.layers.1.mlp.w1.weight": gate, "model.layers.1.mlp.up_proj.weight": up}

    result = check(rewrite(small, tmp_path, change), expect=("diverged", "gibberish", "load-failed"))
    assert "model.layers.1.mlp.gate_proj.weight" in said(result, "tensor-missing", "error")
    assert "belongs to no module" in said(result, "tensor-unexpected")


def test_training_arguments_are_not_read_as_weights(check, small, tmp_path):
    """vllm#373."""
    torch.save(
        argparse.Namespace(learning_rate=1e-4), rewrite(small, tmp_path, file="pytorch_model.bin") / "training_args.bin"
    )
    assert "training_args.bin" in said(check(tmp_path), "stray-bin", "warning")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"bnb_4bit_quant_storage": torch.bfloat16}, id="quant-storage"),
        pytest.param({"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}, id="skipped-modules"),
    ],
)
def test_bnb_settings_as_transformers_saves_them(check, small, tmp_path, settings):
    """vllm#10590 and #9887."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    copy_small_files(find(str(small)), tmp_path)
    AutoModelForCausalLM.from_pretrained(small, quantization_config=config).save_pretrained(tmp_path)
    check(tmp_path, expect=("pass", "unsupported") if "bnb_4bit_quant_storage" in settings else "pass")


def test_overflow_in_float16_is_named(check, small, tmp_path):
    """vllm#17364. The model is sound in bfloat16."""
    rewrite(small, tmp_path, lambda table: table["model.layers.1.mlp.down_proj.weight"].mul_(2**13))
    assert "bfloat16" in said(check(tmp_path, dtype="float16", expect="gibberish"), "not-finite")
    check(tmp_path, dtype="bfloat16")
