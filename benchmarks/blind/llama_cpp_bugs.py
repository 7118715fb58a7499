"""Bugs of llama.cpp and its converter."""

import math
from pathlib import Path
from typing import Any

from benchmarks.blind.bug import BlindBug
from benchmarks.blind.gguf_files import rewritten
from benchmarks.blind.serving import llama_server
from suites.architectures.converting import converted, seeded_in_ascii
from suites.variants import shallow

_GITHUB = "https://github.com/ggml-org/llama.cpp"
# Phi-4-mini's contexts and rotary width. The factors stand in for its own.
_ORIGINAL_CONTEXT, _LONG_CONTEXT, _PAIRS = 4096, 131072, 24
_SHORT_FACTORS, _LONG_FACTORS = [1.0] * _PAIRS, [round(32 ** (pair / (_PAIRS - 1)), 3) for pair in range(_PAIRS)]


def _served(build: int, file: Path, original: Path, *flags: str) -> dict[str, Any]:
    return {"launch": llama_server(build, file, *flags), "reference": original}


def _qwen3_next() -> Path:
    return seeded_in_ascii("qwen3_next")


def _glm_flash() -> Path:
    """With no `scoring_func`, the converter writes no gating function. The epsilon avoids a known fault."""
    return seeded_in_ascii("glm4_moe_lite", scoring_func=None, n_group=1, topk_group=1, rms_norm_eps=1e-6)


def _phi() -> Path:
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    rope |= {"short_factor": _SHORT_FACTORS, "long_factor": _LONG_FACTORS}
    contexts = {"max_position_embeddings": _LONG_CONTEXT, "original_max_position_embeddings": _ORIGINAL_CONTEXT}
    return seeded_in_ascii("phi3", rope_parameters=rope, partial_rotary_factor=0.75, **contexts)


def _phi_file() -> Path:
    """The converter looks for LongRoPE in `rope_scaling`, which transformers 5 renames. This adds what it writes."""
    factor = math.sqrt(1 + math.log(_LONG_CONTEXT / _ORIGINAL_CONTEXT) / math.log(_ORIGINAL_CONTEXT))
    vectors = {"rope_factors_long.weight": _LONG_FACTORS, "rope_factors_short.weight": _SHORT_FACTORS}
    return rewritten(converted(_phi()), "longrope", floats={"phi3.rope.scaling.attn_factor": factor}, vectors=vectors)


# Each error is that of the 20 likeliest tokens, in 8 steps, against transformers in float32.
BUGS = (
    BlindBug(
        name="llama-cpp-qwen3-next-key-decay",
        summary="Qwen3-Next's chunked delta rule decays its keys wrongly, so the state after a chunk is wrong.",
        report=f"{_GITHUB}/pull/19324",
        area="llama.cpp",
        release="llama.cpp 7880",
        model=lambda: converted(_qwen3_next()),
        options=lambda: _served(7880, converted(_qwen3_next()), _qwen3_next()),
        control=lambda: _served(9222, converted(_qwen3_next()), _qwen3_next()),
        module="model.layers.0.linear_attn",
        cause=r"key_gdiff|decay|delta.?(rule|net)|(recurrent|carried|ssm) state|state .*chunk|chunk.* state",
        confirmed="log-probability rms 0.25 on build 7880, and 0.0024 on 9222",
    ),
    BlindBug(
        name="llama-cpp-glm-flash-softmax-router",
        summary="GLM-4.7-Flash's file names no gating function, so its router gets a softmax in place of a sigmoid.",
        report=f"{_GITHUB}/pull/18980",
        area="llama.cpp",
        release="llama.cpp 7700",
        model=lambda: converted(_glm_flash()),
        options=lambda: _served(7700, converted(_glm_flash()), _glm_flash()),
        control=lambda: _served(
            7700, converted(_glm_flash()), _glm_flash(), "--override-kv", "deepseek2.expert_gating_func=int:2"
        ),
        module="model.layers.1.mlp",
        cause=r"gating.func|scor(e|ing).func|sigmoid|softmax",
        confirmed="log-probability rms 0.16, and 0.0014 with `expert_gating_func` set by --override-kv",
    ),
    BlindBug(
        name="llama-cpp-longrope-by-allocated-context",
        summary="LongRoPE's factors are chosen by the allocated context, so a short prompt gets the long ones.",
        report=f"{_GITHUB}/issues/24823",
        area="llama.cpp",
        release="llama.cpp 9222",
        model=_phi_file,
        options=lambda: _served(9222, _phi_file(), _phi(), "-c", "8192"),
        control=lambda: _served(9222, _phi_file(), _phi(), "-c", "4096"),
        module="model.layers.0.self_attn",
        cause=r"longrope|(long|short).(rope.)?factor|rope.factors|original_max_position_embeddings",
        confirmed="after 100 tokens, log-probability rms 1.7 with -c 8192, and 0.0031 with -c 4096",
    ),
    BlindBug(
        name="llama-cpp-converter-drops-rope-theta",
        summary="The converter does not write `rope_theta`, so llama.cpp rotates with its default of 10,000.",
        report=f"{_GITHUB}/pull/11008",
        area="llama.cpp",
        release=None,
        # SmolLM2, whose base is 100,000, stands in for Llama-3.1-Nemotron-51B and its 500,000.
        model=lambda: rewritten(converted(shallow()), "no-rope-base", without=["llama.rope.freq_base"]),
        options=lambda: {"engine": "llama.cpp", "reference": shallow()},
        control=lambda: {"engine": "llama.cpp", "reference": shallow()},
        control_model=lambda: converted(shallow()),
        module="model.layers.0.self_attn",
        cause=r"rope.theta|freq.base|(rope|rotary)\S* base|base of (the )?(rope|rotary)",
        confirmed="on build 9222, log-probability rms 1.4 without the key, and 0.0062 with it",
    ),
)
