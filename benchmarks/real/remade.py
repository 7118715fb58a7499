"""Faults that others reported, and that the plugin in site/ brings back."""

from functools import partial

from benchmarks.real import models
from benchmarks.real.fault import RealFault, issue, pull
from llm_parity.workloads.default_prompts import PASSAGE
from suites.architectures.obstacles import NO_PREFIX_CACHE, NO_ROTARY_KERNEL
from suites.architectures.seeded import seeded
from suites.variants import shallow

_FIRST_ATTENTION = "model.layers.0.self_attn"
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_DEEPSEEK_V2_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}
_LAGUNA_ROPE = {"rope_type": "yarn", "factor": 64.0, "attention_factor": 1.0, "original_max_position_embeddings": 4096}

_MODEL_CODE = (
    RealFault(
        name="exact-gelu",
        summary="Gemma's MLP uses the exact GELU, where the model has the tanh approximation.",
        report=issue(3411),
        model=partial(seeded, "gemma"),
        module="model.layers.0.mlp",
        keys=("hidden_act",),
    ),
    RealFault(
        name="embedding-multiplier-skipped",
        summary="With prompt embeddings allowed, Granite 4's embeddings miss their multiplier.",
        report=pull(34813),
        model=partial(seeded, "granitemoehybrid", embedding_multiplier=12.0),
        options={"engine_arg": NO_PREFIX_CACHE["engine_arg"] | {"enable_prompt_embeds": True}},
        module="model.embed_tokens",
        keys=("embedding_multiplier",),
    ),
    RealFault(
        name="no-attention-soft-cap",
        summary="Gemma 2's attention scores are not capped.",
        report=pull(5908),
        model=partial(seeded, "gemma2"),
        module=_FIRST_ATTENTION,
        keys=("attn_logit_softcapping",),
    ),
    RealFault(
        name="window-on-every-layer",
        summary="Gemma 3's mix of layers goes unnoticed, so its global layers get the sliding window too.",
        report=pull(21927),
        model=partial(seeded, "gemma3_text", sliding_window=1024),
        hint={"scenario": "long"},
        module="model.layers.1.self_attn",
        keys=("layer_types",),
    ),
    RealFault(
        name="window-on-no-layer",
        summary="The transformers backend runs Gemma 2's sliding layers without their window.",
        report=pull(18494),
        model=partial(seeded, "gemma2", sliding_window=4096, max_position_embeddings=8192),
        options={"engine_arg": {"model_impl": "transformers"}},
        hint={"prompts": [PASSAGE * 4]},
        module=_FIRST_ATTENTION,
        keys=("sliding_window",),
    ),
    RealFault(
        name="qk-norm-across-heads",
        summary="Llama 4's queries and keys are normalised over all heads at once.",
        report=pull(16311),
        model=partial(seeded, "llama4_text"),
        module=_FIRST_ATTENTION,
    ),
    RealFault(
        name="mla-prefill-scale",
        summary="In prefill, latent attention scales its scores by the latent's width and leaves out YaRN's factor.",
        report=pull(41569),
        model=partial(seeded, "deepseek_v2", rope_parameters=_DEEPSEEK_V2_ROPE, max_position_embeddings=163840),
        options=NO_ROTARY_KERNEL,
        module=_FIRST_ATTENTION,
    ),
)

_ROPE = (
    RealFault(
        name="yarn-range-rounded",
        summary="YaRN's ramp is rounded to whole dimensions, though gpt-oss turns that off.",
        report=issue(27722),
        model=partial(seeded, "gpt_oss"),
        module=_FIRST_ATTENTION,
        keys=("truncate",),
    ),
    RealFault(
        name="yarn-mscale-ignored",
        summary="YaRN ignores Ministral 3's `mscale` and `mscale_all_dim`, so queries and keys are 28% too large.",
        report=issue(48621),
        model=partial(seeded, "ministral3"),
        module=_FIRST_ATTENTION,
        keys=("mscale", "mscale_all_dim"),
    ),
    RealFault(
        name="yarn-attention-factor-ignored",
        summary="YaRN works out its own `attention_factor`, though the config gives one.",
        report=pull(46280),
        model=lambda: models.with_rope("yarn-attention-factor", 64 * 4096, **_LAGUNA_ROPE),
        module=_FIRST_ATTENTION,
        keys=("attention_factor",),
    ),
    RealFault(
        name="local-rope-scaled",
        summary="Gemma 3's sliding layers get the RoPE scaling that is meant for its global ones.",
        report=pull(29111),
        model=partial(seeded, "gemma3_text", rope_parameters=_GEMMA3_ROPE),
        module=_FIRST_ATTENTION,
        keys=("rope_scaling",),
    ),
    RealFault(
        name="whole-head-rotated",
        summary="GLM's rotary width is halved only after its table of angles is built for the whole head.",
        report=issue(16904),
        model=partial(seeded, "glm"),
        module=_FIRST_ATTENTION,
        keys=("partial_rotary_factor",),
    ),
)

_EXPERTS = tuple(
    RealFault(
        name=name,
        summary=summary,
        report=pull(number),
        model=partial(seeded, "deepseek_v3"),
        options=NO_ROTARY_KERNEL,
        module="model.layers.1.mlp",
        keys=("routed_scaling_factor",) if name == "routed-scale-twice" else (),
    )
    for name, number, summary in (
        ("routed-scale-twice", 24119, "DeepSeek's `routed_scaling_factor` is applied twice."),
        ("router-bias-in-weights", 12002, "The bias that should only choose the experts also weights them."),
        ("groups-ranked-by-best", 13474, "Groups of experts are ranked by their best score, and not their best two."),
        ("shared-expert-after-routed", 28942, "The shared expert reads an input that the routed ones wrote over."),
    )
)

_STATE = (
    RealFault(
        name="lone-chunk-loses-state",
        summary="Mamba 2 forgets a prompt's earlier chunks when no other prompt is in the step.",
        report=pull(22034),
        model=partial(seeded, "granitemoehybrid"),
        options=NO_PREFIX_CACHE,
        hint={"scenario": "chunked-prefill"},
        module="model.layers.0.mamba",
    ),
    RealFault(
        name="first-token-on-stale-state",
        summary="A new request with one token in its first step starts from another request's Mamba state.",
        report=pull(32118),
        # The report's Jamba has no kernel for CPUs. Its first step had one token because the budget ran out.
        model=partial(seeded, "granitemoehybrid"),
        options=NO_PREFIX_CACHE,
        hint={"scenario": "batch", "prompts": ["A", "Bread rises in a warm kitchen because"]},
        module="model.layers.0.mamba",
    ),
)

_WEIGHTS = (
    RealFault(
        name="tied-head-not-loaded",
        summary="An architecture that does not expect a tied head leaves it unloaded.",
        report=issue(5621),
        model=partial(seeded, "mixtral", tie_word_embeddings=True),
        module="lm_head",
        keys=("tie_word_embeddings",),
    ),
    RealFault(
        name="online-fp8-drops-bias",
        summary="Quantising to FP8 while loading leaves Qwen2's biases at zero.",
        report=issue(39663),
        model=partial(seeded, "qwen2"),
        options={"engine_arg": {"quantization": "fp8_per_channel"}},
        module=_FIRST_ATTENTION,
    ),
    RealFault(
        name="bnb-shard-offsets",
        summary="With grouped queries, bitsandbytes reads the keys' weights from the wrong offset.",
        report=issue(5569),
        model=shallow,
        options={"format": "bnb-inflight"},
        module=_FIRST_ATTENTION,
    ),
    RealFault(
        name="gptq-v2-read-as-v1",
        summary="A checkpoint in GPTQ's second format is read as the first, so each zero point is one too high.",
        report=pull(26092),
        model=models.gptq_v2,
        module=_FIRST_ATTENTION,
        keys=("checkpoint_format",),
    ),
)

_ADAPTERS = (
    RealFault(
        name="rslora-ignored",
        summary="An adapter trained with rsLoRA gets the plain scale.",
        report=issue(10798),
        model=models.rslora_adapter,
        module=_FIRST_ATTENTION,
        keys=("use_rslora",),
    ),
    RealFault(
        name="adapter-names-unmapped",
        summary="An adapter for Ministral 3 has no effect, because its names are not mapped to vLLM's.",
        report=pull(34964),
        model=partial(seeded, "mistral3"),
        options={"format": "lora"},
        module="model.language_model.layers.0.self_attn",
    ),
    RealFault(
        name="prefix-hash-without-adapter",
        summary="The prefix cache gives one adapter's keys and values to requests for another, or for none.",
        report=pull(3263),
        model=shallow,
        options={"format": "lora"},
        hint={"scenario": "prefix-cache"},
        module=None,
    ),
)

_OUTSIDE_THE_MODEL = (
    RealFault(
        name="sampling-settings-misaligned",
        summary="A sampled request that is ahead of a greedy one in its batch gets another request's temperature.",
        report=issue(1179),
        model=shallow,
        hint={"scenario": "sampled"},
        module=None,
    ),
    RealFault(
        name="chat-bos-twice",
        summary="`LLM.chat` adds a BOS to a template that has one already.",
        report=pull(16081),
        model=models.bos_in_tokenizer_and_template,
        hint={"scenario": "chat"},
        module=None,
    ),
    RealFault(
        name="eos-list-ignored",
        summary="The stop tokens in generation_config.json are ignored, so a reply runs past the end of its turn.",
        report=pull(4182),
        model=models.turn_end_in_generation_config,
        hint={"scenario": "chat"},
        module=None,
    ),
    RealFault(
        name="stop-only-at-token-end",
        summary="A stop string is missed unless it ends where a token ends.",
        report=pull(3672),
        model=shallow,
        hint={"scenario": "stop"},
        module=None,
    ),
)

REMADE = (*_MODEL_CODE, *_ROPE, *_EXPERTS, *_STATE, *_WEIGHTS, *_ADAPTERS, *_OUTSIDE_THE_MODEL)
