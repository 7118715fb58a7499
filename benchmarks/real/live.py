"""Faults that vLLM 0.32.0 has on a CPU, with no plugin."""

from functools import partial

from benchmarks.real import models
from benchmarks.real.fault import RealFault, issue, pull
from suites.architectures.seeded import seeded
from suites.variants import SMOL, shallow

# Ministral 3's own settings, except that its original context is 16,384 tokens.
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 1024,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}

_REPORTED = (
    RealFault(
        name="adapter-leaks-to-base",
        summary="A request for the base model gets the adapter of its neighbour in the batch.",
        report=issue(48421),
        remade=False,
        model=lambda: SMOL,
        options={"engine_arg": {"max_loras": 1}},
        hint={"scenario": "mixed-adapters"},
        module="model.layers.0.self_attn",
        confirmed="on four layers, log-probability rms 2.9 beside an adapter's request, 0.093 alone",
    ),
    RealFault(
        name="adapter-prompt-logprobs",
        summary="With an adapter, a batch that asks for its prompts' log-probabilities crashes in the head.",
        report=issue(16668),
        remade=False,
        model=shallow,
        options={"format": "lora"},
        hint={"scenario": "prompt-logprobs"},
        module="lm_head",
        confirmed="two such requests raise a RuntimeError in the head's einsum",
    ),
    RealFault(
        name="dynamic-ntk-table-short",
        summary="With dynamic NTK, the table of angles ends at the original length, and later positions read past it.",
        report=pull(55910),
        remade=False,
        model=partial(models.with_rope, "dynamic-ntk", 256, rope_type="dynamic", factor=4.0),
        hint={"scenario": "long"},
        module="model.layers.0.self_attn",
        keys=("factor",),
        confirmed="log-probabilities are NaN after 320 tokens; their rms is 0.11 after 200",
    ),
    RealFault(
        name="overwritten-adapter-cached",
        summary="An adapter that is overwritten and loaded in place is served from the old one's prefix cache.",
        report=issue(42125),
        remade=False,
        model=shallow,
        options={"format": "lora"},
        hint={"scenario": "adapter-reload"},
        module=None,
        confirmed="256 stale tokens, and a log-probability of −4.65 for −4.16",
    ),
    RealFault(
        name="backend-logits-unscaled",
        summary="The transformers backend does not divide Granite's logits by `logits_scaling`.",
        report=pull(52158),
        remade=False,
        model=partial(seeded, "granite", logits_scaling=9.0),
        options={"engine_arg": {"model_impl": "transformers"}},
        module="lm_head",
        keys=("logits_scaling",),
        confirmed="log-probability rms 1.4 on that backend, 0.0092 with vLLM's own class",
    ),
    RealFault(
        name="query-scaling-skipped",
        summary="Ministral 3's queries are not scaled past the original context, as `rope_parameters` asks.",
        report=issue(48621),
        remade=False,
        model=partial(seeded, "ministral3", rope_parameters=_MINISTRAL3_ROPE, max_position_embeddings=16 * 1024),
        hint={"scenario": "long"},
        module="model.layers.0.self_attn",
        keys=("llama_4_scaling_beta",),
        confirmed="log-probability rms 0.052, and 0.012 with the scaling given in `hf_overrides`",
    ),
)

_FOUND_HERE = (
    RealFault(
        name="draft-temperatures",
        summary="With drafts, a batch that has a sampled request is verified with uninitialised temperatures.",
        report=None,
        similar_report=pull(42638),  # From when the same function launched a Triton kernel that never ran.
        remade=False,
        model=lambda: SMOL,
        hint={"scenario": "speculative"},
        module=None,
        confirmed="at temperature 0.02 the text is noise, and a greedy reply changes beside a sampled request",
    ),
    RealFault(
        name="tied-head-stale-on-reload",
        summary="A reload does not pack a tied head again, so the logits come from the old embedding.",
        report=None,
        remade=False,
        model=lambda: SMOL,
        hint={"scenario": "weight-reload"},
        module="lm_head",
        confirmed="a reload that zeroes nine tenths of the embedding leaves the log-probabilities as they were",
    ),
    RealFault(
        name="rotary-kernel-split-heads",
        summary="The CPU's rotary kernel is wrong for queries that are split by head, as LFM2's are.",
        report=None,
        remade=False,
        model=partial(seeded, "lfm2"),
        module="model.layers.1.self_attn",
        confirmed="log-probability rms 0.33 with the kernel, 0.02 without",
    ),
    RealFault(
        name="ungrouped-router-bias",
        summary="The CPU's router ignores ERNIE 4.5's `e_score_correction_bias`, since its experts are not in groups.",
        report=None,
        remade=False,
        model=partial(seeded, "ernie4_5_moe"),
        module="model.layers.1.mlp",
        confirmed="log-probability rms in float32 0.16, and 1.1e-06 once transformers' bias is zeroed",
    ),
    RealFault(
        name="per-layer-embeddings-unused",
        summary="Gemma 3n's class for text never looks up the embeddings for each layer.",
        report=None,
        remade=False,
        model=partial(seeded, "gemma3n_text"),
        module="model.layers.0*",
        confirmed="log-probability rms 0.2, and 0.024 once transformers' table is zeroed",
    ),
)

LIVE = (*_REPORTED, *_FOUND_HERE)
