"""Planted faults and healthy runs beyond dense models: experts, latent attention, hybrids and quantised formats."""

import random
from typing import Any

from benchmarks.states import EIGHT_PROMPTS, State, drawn_workload
from llm_parity.checkpoints.formats.quantised import IN_4_BITS, KINDS
from llm_parity.system.hardware import has_gpu_or_avx512
from suites.architectures.obstacles import LATENT_EPSILON, WORKAROUNDS
from suites.architectures.seeded import seeded
from suites.variants import shallow
from tests.planted import fault

_EXPERTS = """afmoe cohere2_moe exaone_moe flex_olmo glm4_moe gpt_oss granitemoe granitemoeshared hunyuan_v1_moe hy_v3
llama4_text mellum mixtral olmoe qwen2_moe qwen3_moe qwen3_5_moe_text"""
_LATENT = "deepseek_v2 deepseek_v3 glm4_moe_lite minicpm3"
_HYBRIDS = "falcon_h1 granitemoehybrid lfm2 lfm2_moe mamba2 qwen3_5_text qwen3_next"
_DENSE = """apertus arcee bloom cohere ernie4_5 exaone4 falcon gemma gemma2 gemma3_text gemma4_text glm4 gpt_bigcode
gpt_neox gptj granite ministral3 mistral nemotron olmo2 opt phi phi3 qwen2 qwen3 seed_oss stablelm starcoder2"""
ARCHITECTURES = " ".join([_EXPERTS, _LATENT, _HYBRIDS, _DENSE]).split()
_RUNS_OF_EACH = 8
_SHORT: dict[str, Any] = {"prompts": EIGHT_PROMPTS[:4], "max_tokens": 8}
_IN_THREE_DTYPES = ("mixtral", "qwen3_moe", "minicpm3", "lfm2")

Planted = tuple[dict[str, Any], str]


def _in(layer: int, inner: str, kind: str, named: str = "", **settings: Any) -> Planted:
    """`named` is the block's name in transformers, where vLLM has another."""
    block = f"model.layers.{layer}.{named or inner.split('.')[0]}"
    return fault(kind, module=f"model.layers.{layer}.{inner}", **settings), block


_OF_ARCHITECTURES: dict[str, list[Planted]] = {
    "mixtral": [
        _in(1, "block_sparse_moe", "router_wrong", "mlp"),
        _in(2, "block_sparse_moe", "routing_scale", "mlp", by=1.02),
        _in(3, "block_sparse_moe", "experts_swapped", "mlp"),
        _in(0, "block_sparse_moe", "last_choice_dropped", "mlp"),
    ],
    "qwen3_moe": [
        _in(2, "mlp", "routing_scale", by=0.98),
        _in(1, "mlp", "expert_scale", expert=3, by=1.05),
        _in(0, "mlp", "last_choice_dropped", phase="decode"),
        _in(3, "mlp", "router_wrong"),
    ],
    "qwen2_moe": [
        _in(1, "mlp", "shared_expert_dropped"),
        _in(2, "mlp.shared_expert.down_proj", "weight_scale", by=1.05),
        _in(3, "mlp", "expert_scale", expert=0, by=0.9),
        _in(0, "mlp", "output_scale", by=1.05, slot=1),
    ],
    "gpt_oss": [
        _in(2, "mlp", "routing_scale", by=1.03),
        _in(1, "mlp", "experts_swapped"),
    ],
    "deepseek_v3": [
        _in(1, "self_attn", "output_scale", by=1.02, phase="decode"),
        _in(2, "self_attn.kv_a_layernorm", "norm_epsilon", epsilon=0.05),
        _in(0, "self_attn.q_b_proj", "weight_scale", by=1.02),
        _in(3, "self_attn.kv_b_proj", "weight_row_lost", row=200),
        _in(2, "mlp", "shared_expert_dropped"),
        _in(3, "mlp", "routing_scale", by=1.03),
    ],
    "deepseek_v2": [
        _in(0, "self_attn.kv_a_layernorm", "weight_scale", by=1.03),
        _in(1, "self_attn.o_proj", "weight_scale", by=0.985),
        _in(3, "self_attn", "output_noise", by=0.03),
        _in(2, "self_attn", "output_scale", by=0.95, slot=2),
    ],
    "minicpm3": [
        _in(1, "self_attn", "attention_scale", by=1.05),
        _in(2, "self_attn", "cache_write_lost", position=10),
    ],
    "qwen3_next": [
        _in(0, "linear_attn", "output_scale", by=1.03, phase="decode"),
        _in(1, "linear_attn", "state_leaks"),
        _in(2, "linear_attn.out_proj", "weight_scale", by=1.02),
        _in(1, "linear_attn", "output_noise", by=0.05),
    ],
    "granitemoehybrid": [
        _in(2, "mamba", "state_leaks"),
        _in(0, "mamba.in_proj", "weight_scale", by=1.02),
        _in(3, "mamba", "output_scale", by=0.95, slot=0),
        _in(2, "mamba", "output_scale", by=1.03, phase="decode"),
    ],
    "lfm2": [
        _in(0, "short_conv", "output_scale", "conv", by=1.02),
        _in(2, "short_conv", "state_leaks", "conv"),
    ],
}
_OF_FORMATS: dict[str, list[Planted]] = {
    "fp8": [
        _in(2, "mlp.down_proj", "layer_scale", by=1.02),
        _in(1, "self_attn.qkv_proj", "shard_scale"),
        _in(0, "self_attn", "attention_scale", by=1.05),
        _in(3, "self_attn.o_proj", "layer_scale", by=0.98),
    ],
    "w8a8": [
        _in(1, "mlp.gate_up_proj", "weight_scale", by=1.02),
        _in(2, "self_attn.o_proj", "weight_row_lost", row=11),
        _in(3, "mlp", "activation", name="gelu"),
        _in(1, "self_attn", "rope_shift", by=1, phase="decode"),
    ],
    "w4a16": [
        _in(2, "mlp.down_proj", "weight_scale", by=1.02),
        _in(0, "mlp", "output_scale", by=1.02, phase="decode"),
    ],
    "awq": [
        _in(3, "self_attn.o_proj", "weight_scale", by=0.98),
        _in(1, "mlp.down_proj", "weights_swapped", other="model.layers.2.mlp.down_proj"),
    ],
    "gptq": [
        _in(0, "self_attn.qkv_proj", "weight_row_lost", row=600),
        _in(2, "mlp.gate_up_proj", "weight_scale", by=1.015),
    ],
}


def formats() -> list[str]:
    return [kind for kind in KINDS if kind not in IN_4_BITS or has_gpu_or_avx512()]


def _of_architecture(name: str, dtype: str = "bfloat16", **rest: Any) -> State:
    settings = LATENT_EPSILON if (name, dtype) == ("minicpm3", "float32") else {}
    return State(str(seeded(name, **settings)), dtype, "as-is", options=WORKAROUNDS.get(name, {}), **rest)


def _of_format(kind: str, **rest: Any) -> State:
    return State(str(shallow()), "bfloat16", kind, **rest)


def faults() -> list[State]:
    """Those at even places may be used to choose limits. Those at odd places are held out."""
    states = []
    for name, own in _OF_ARCHITECTURES.items():
        states += [_of_architecture(name, planted=[wrong], module=block, **_SHORT) for wrong, block in own]
    for kind in formats():
        states += [_of_format(kind, planted=[wrong], module=block, **_SHORT) for wrong, block in _OF_FORMATS[kind]]
    return states


def healthy(seed: int = 1) -> list[State]:
    """The first run of each has the faults' own workload. Seed 0 may be used to choose limits."""
    draw = random.Random(seed)

    def workloads() -> list[dict[str, Any]]:
        return [_SHORT, *(drawn_workload(draw) for _ in range(_RUNS_OF_EACH - 1))]

    engines = [(name, "bfloat16") for name in ARCHITECTURES]
    engines += [(name, dtype) for name in _IN_THREE_DTYPES for dtype in ("float16", "float32")]
    states = [_of_architecture(name, dtype, **workload) for name, dtype in engines for workload in workloads()]
    return states + [_of_format(kind, **workload) for kind in formats() for workload in workloads()]
