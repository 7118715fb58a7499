"""Bugs of SGLang. The plugin in sglang_site/ brings back those that are fixed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.blind.bug import BlindBug
from benchmarks.blind.serving import SGLANG, SGLANG_RELEASE, sglang_serve
from suites.architectures.seeded import seeded
from suites.templates.families import model_of
from suites.variants import INSTRUCT, shallow

_GITHUB = "https://github.com/sgl-project/sglang"
_PLUGIN = {"PYTHONPATH": str(Path(__file__).parent / "sglang_site")}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def _remade(name: str, settings: Callable[[], dict[str, Any]], **fields: Any) -> BlindBug:
    return BlindBug(
        name=name,
        area="SGLang",
        release=None,
        options=lambda: settings() | {"engine_env": _PLUGIN | {"BLIND_BUG": name}},
        control=lambda: settings() | {"engine_env": _PLUGIN},
        **fields,
    )


BUGS = (
    _remade(
        "sglang-gemma3-unscaled-rope",
        lambda: {"engine": SGLANG},
        summary="Gemma 3's global layers lose their linear RoPE scaling.",
        report=f"{_GITHUB}/pull/21537",  # It was reported on an NPU.
        model=lambda: seeded("gemma3_text", rope_parameters=_GEMMA3_ROPE),
        module="model.layers.1.self_attn",
        cause=r"rope.(scaling|parameters|type)|linear (rope )?scaling|(rope|rotary).*(factor|unscaled|not scaled)",
        confirmed="log-probability rms 0.19 with the bug, and 0.010 without",
    ),
    _remade(
        "sglang-untied-head-overwritten",
        lambda: {"engine": SGLANG},
        summary="The embedding is loaded into the head, though `tie_word_embeddings` is false.",
        report=f"{_GITHUB}/pull/15398",
        model=lambda: seeded("qwen2", tie_word_embeddings=False),  # It stands in for a model that takes images.
        module="lm_head",
        cause=r"tie_word_embeddings|\b(un)?tied\b|head.*embed|embed.*head",
        confirmed="log-probability rms 2.3 with the bug, and 0.011 without",
    ),
    _remade(
        "sglang-tool-defaults-in-prompt",
        lambda: {"launch": sglang_serve(model_of("qwen2_5"), "--tool-call-parser", "qwen")},
        summary="Tools get `strict` and `defer_loading`, which the client never sent, and the template prints them.",
        report=f"{_GITHUB}/issues/29061",
        model=lambda: model_of("qwen2_5"),  # Any template will do that prints the whole schema.
        module=None,
        cause=r"\bstrict\b|defer_loading|tool\S* (schema|definition)|(prompt|template).*\btools\b|\btools\b.*prompt",
        confirmed="a chat with one tool has 183 tokens with the bug, and 171 without it and in transformers",
    ),
    _remade(
        "sglang-logit-bias-ignored",
        lambda: {"launch": sglang_serve(shallow(INSTRUCT))},
        summary="A request's `logit_bias` is accepted, and has no effect.",
        report=f"{_GITHUB}/issues/3059",
        model=lambda: shallow(INSTRUCT),  # It stands in for Gemma 2.
        module=None,
        cause=r"logit.bias",
        confirmed="a bias of 100 leaves the text as it was; without the bug, all 12 tokens are the biased one, "
        "as in transformers",
    ),
    _remade(
        "sglang-repetition-penalty-ignored",
        lambda: {"launch": sglang_serve(shallow(INSTRUCT))},  # The reporter also had drafts, which do not run on a CPU.
        summary="A request's `repetition_penalty` is accepted, and has no effect.",
        report=f"{_GITHUB}/issues/28179",
        model=lambda: shallow(INSTRUCT),
        module=None,
        cause=r"repetition.penalty",
        confirmed="a penalty of 1.5 leaves the text as it was; without the bug, the text is transformers'",
    ),
    BlindBug(
        name="sglang-top-k-drops-ties",
        summary="The PyTorch sampler cuts at rank k, so it never draws the tokens that tie with the kth.",
        report=f"{_GITHUB}/pull/33539",
        area="SGLang",
        release=SGLANG_RELEASE,
        model=shallow,
        options=lambda: {"engine": SGLANG, "engine_arg": {"sampling_backend": "pytorch"}},
        control=None,  # The samplers that keep ties need a GPU.
        module=None,
        cause=r"top.k",
        confirmed="with the sampler's function alone: of probabilities 0.4, 0.2, 0.2 and 0.2 at top_k 2, the last two "
        "are never drawn in 3,000 tries, and transformers keeps all four",
    ),
)
