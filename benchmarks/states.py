"""The engine states that accuracy is measured on: planted faults, and healthy runs."""

import os
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS, PASSAGE, TOKENIZER_PROBES
from suites.variants import GPT2, INSTRUCT, SMOL
from tests.planted import ENVIRONMENT, fault

DISTIL = "distilbert/distilgpt2"
EIGHT_PROMPTS = [*(prompt.prompt or "" for prompt in DEFAULT_PROMPTS[:-1]), PASSAGE[:250]]
SETUPS = {
    "usual": ENVIRONMENT,
    "one thread": ENVIRONMENT | {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    "AVX2": {
        "PYTHONPATH": os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(Path(__file__).with_name("avx2"))]),
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
}
"""The engine's environment."""


@dataclass(frozen=True)
class State:
    model: str
    dtype: str
    format: str
    planted: list[dict[str, Any]] = field(default_factory=list)
    module: str | None = None
    """The one that should be named first."""
    prompts: list[str] = field(default_factory=lambda: EIGHT_PROMPTS)
    max_tokens: int = 32
    setup: str = "usual"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def engine(self) -> tuple[str, ...]:
        """Equal for states that one loaded engine serves."""
        return self.setup, self.model, self.dtype, self.format, str(self.options)

    @property
    def title(self) -> str:
        return f"{Path(self.model).name} in {self.dtype if self.format == 'as-is' else self.format}"


def _llama(kind: str, layer: int, inner: str, **settings: Any) -> tuple[dict[str, Any], str]:
    block = "" if kind == "residual_scale" else f".{inner.split('.')[0]}"
    return fault(kind, module=f"model.layers.{layer}.{inner}", **settings), f"model.layers.{layer}{block}"


def _gpt2(kind: str, layer: int, inner: str, **settings: Any) -> tuple[dict[str, Any], str]:
    return fault(
        kind, module=f"transformer.h.{layer}.{inner}", **settings
    ), f"transformer.h.{layer}.{inner.split('.')[0]}"


_FIRST_ATTENTION = "model.layers.0.self_attn"
_FAULTS = {
    (SMOL, "bfloat16", "as-is"): [
        _llama("weight_scale", 17, "mlp.down_proj", by=1.02),
        _llama("weight_scale", 4, "self_attn.o_proj", by=1.015),
        _llama("output_scale", 12, "self_attn", by=0),
        _llama("output_scale", 25, "mlp", by=0),
        _llama("attention_scale", 21, "self_attn", by=1.1),
        _llama("attention_scale", 8, "self_attn", by=1.04),
        (fault("rope_base", base=90_000), _FIRST_ATTENTION),
        (fault("rope_base", base=10_000), _FIRST_ATTENTION),
        _llama("rope_shift", 6, "self_attn", by=1, phase="decode"),
        _llama("rope_shift", 19, "self_attn", by=-1, phase="decode"),
        _llama("mask", 10, "self_attn", window=32),
        _llama("mask", 23, "self_attn", window=16),
        _llama("cache_precision", 15, "self_attn", dtype="float8_e5m2"),
        _llama("cache_precision", 27, "self_attn", dtype="float8_e4m3fn"),
        _llama("output_scale", 3, "mlp", by=1.05, slot=2),
        _llama("output_scale", 28, "self_attn", by=0.9, slot=5),
        _llama("output_noise", 13, "mlp", by=0.01),
        _llama("output_noise", 22, "mlp", by=0.015),
        _llama("norm_epsilon", 0, "input_layernorm", epsilon=1e-3),
        (fault("logits_scale", by=1.01), "lm_head"),
    ],
    (SMOL, "float32", "as-is"): [
        _llama("weight_scale", 9, "mlp.gate_up_proj", by=1.0001),
        _llama("output_scale", 20, "self_attn", by=1.0001),
        _llama("norm_epsilon", 0, "input_layernorm", epsilon=1e-6),
        _llama("norm_epsilon", 1, "post_attention_layernorm", epsilon=1e-6),
        _llama("cache_precision", 5, "self_attn", dtype="float16"),
        (fault("rope_base", base=99_900), _FIRST_ATTENTION),
        _llama("activation", 20, "mlp", name="gelu"),
        _llama("activation", 7, "mlp", name="mish"),
        _llama("weights_swapped", 11, "mlp.down_proj", other="model.layers.12.mlp.down_proj"),
        _llama("zero_query_head", 9, "self_attn", head=4),
    ],
    (INSTRUCT, "float16", "as-is"): [
        _llama("residual_scale", 14, "post_attention_layernorm", by=1.005),
        _llama("residual_scale", 26, "post_attention_layernorm", by=0.997),
        _llama("cache_write_lost", 16, "self_attn", position=20),
        _llama("weight_row_lost", 18, "mlp.down_proj", row=100),
    ],
    (SMOL, "bfloat16", "lora"): [
        _llama("adapter_scale", 10, "mlp.down_proj", by=0.5),
        _llama("adapter_scale", 24, "self_attn.o_proj", by=2),
        _llama("adapter_scale", 5, "self_attn.o_proj", by=0, phase="prefill"),
        _llama("adapter_scale", 16, "mlp.down_proj", by=0, phase="decode"),
    ],
    (SMOL, "bfloat16", "bnb-int8"): [
        _llama("quantisation_scale", 7, "mlp.down_proj", by=1.1),
        _llama("quantisation_scale", 21, "self_attn.o_proj", by=1.02),
    ],
    (SMOL, "bfloat16", "bnb-nf4"): [
        _llama("quantisation_scale", 12, "mlp.down_proj", by=1.5),
        _llama("quantisation_scale", 2, "self_attn.o_proj", by=1.1),
    ],
    (DISTIL, "bfloat16", "as-is"): [
        _gpt2("bias_lost", 2, "attn.c_proj"),
        _gpt2("bias_lost", 4, "mlp.c_fc"),
        _gpt2("activation", 3, "mlp", name="relu"),
        _gpt2("output_scale", 1, "attn", by=1.02),
        _gpt2("mask", 2, "attn", ahead=1),
        _gpt2("cache_write_lost", 4, "attn", phase="decode"),
        (fault("output_scale", module="transformer.wte", by=1.02), "transformer.wte"),
        _gpt2("weight_scale", 3, "ln_2", by=1.02),
    ],
    (DISTIL, "float32", "as-is"): [
        _gpt2("activation", 1, "mlp", name="gelu"),
        _gpt2("norm_epsilon", 0, "ln_1", epsilon=1e-6),
        _gpt2("attention_scale", 5, "attn", by=1.001),
        _gpt2("mask", 3, "attn", window=48),
        (fault("logits_scale", by=1.0001), "lm_head"),
        _gpt2("output_noise", 4, "mlp", by=1e-4, phase="decode"),
        _gpt2("weight_row_lost", 0, "mlp.c_proj", row=7),
        _gpt2("output_scale", 2, "mlp", by=1.01, slot=3, phase="decode"),
        _gpt2("zero_query_head", 1, "attn", head=11),
        _gpt2("weights_swapped", 2, "attn.c_proj", other="transformer.h.3.attn.c_proj"),
    ],
}
FAULTS = [State(*engine, [planted], module) for engine, faults in _FAULTS.items() for planted, module in faults]
"""Those at even places may be used to choose limits. Those at odd places are held out."""

_HEALTHY = {
    (SMOL, "bfloat16", "as-is", "usual"): 30,
    (SMOL, "float32", "as-is", "usual"): 20,
    (INSTRUCT, "float16", "as-is", "usual"): 16,
    (SMOL, "bfloat16", "lora", "usual"): 10,
    (SMOL, "bfloat16", "bnb-int8", "usual"): 6,
    (SMOL, "bfloat16", "bnb-nf4", "usual"): 4,
    (DISTIL, "bfloat16", "as-is", "usual"): 30,
    (DISTIL, "float32", "as-is", "usual"): 24,
    (DISTIL, "float16", "bin", "usual"): 20,
    (GPT2, "bfloat16", "sharded", "usual"): 10,
    (INSTRUCT, "float32", "lora", "usual"): 8,
    (INSTRUCT, "float16", "bnb-inflight", "usual"): 3,
    (INSTRUCT, "float16", "bnb-int8", "usual"): 3,
    (DISTIL, "float32", "safetensors", "one thread"): 10,
    (DISTIL, "bfloat16", "safetensors", "one thread"): 6,
    (SMOL, "bfloat16", "as-is", "AVX2"): 12,
    (DISTIL, "bfloat16", "as-is", "AVX2"): 8,
}
_HARMLESS = ([], [], [fault("split_sums")], [fault("float32_products")], [fault("float32_elementwise")])


def drawn_workload(draw: random.Random) -> dict[str, Any]:
    texts = [*EIGHT_PROMPTS, *TOKENIZER_PROBES, "a", "0 0 0 0 0 0 0 0", "{\n\t"]

    def prompt() -> str:
        start = draw.randrange(len(PASSAGE) // 2)
        return draw.choice([*draw.sample(texts, 3), PASSAGE[start : start + draw.choice((20, 60, 150, 600))]])

    prompts = [prompt() for _ in range(draw.choice((1, 1, 2, 3, 5)))]
    return {"prompts": prompts, "max_tokens": draw.choice((1, 2, 4, 8))}


def healthy(seed: int = 1) -> list[State]:
    """Seed 0 may be used to choose limits."""
    draw, states = random.Random(seed), []
    for (model, dtype, kind, setup), count in _HEALTHY.items():
        # The first of each group has the faults' own workload. The harmless changes come in runs.
        states.append(State(model, dtype, kind, setup=setup))
        for at in range(count - 1):
            planted = _HARMLESS[5 * at // count] if kind in ("as-is", "bin", "sharded", "safetensors") else []
            states.append(State(model, dtype, kind, planted, setup=setup, **drawn_workload(draw)))
    return states
