"""An SGLang plugin that brings back the reported bug that BLIND_BUG names. Without that variable it does nothing."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any


def register() -> None:
    if name := os.environ.get("BLIND_BUG"):
        _BUGS[name]()


def _gemma3_without_scaling() -> None:
    from sglang.srt.models.gemma3_causal import Gemma3RotaryEmbedding

    init = Gemma3RotaryEmbedding.__init__

    def init_with_only_the_base(rotary: Any, config: Any, *args: Any, **options: Any) -> None:
        # Each table has its own copy of the config.
        config.rope_parameters = {"rope_type": "default", "rope_theta": config.rope_parameters["rope_theta"]}
        init(rotary, config, *args, **options)

    Gemma3RotaryEmbedding.__init__ = init_with_only_the_base


def _head_always_tied() -> None:
    from sglang.srt.models.qwen2 import Qwen2ForCausalLM

    load_weights = Qwen2ForCausalLM.load_weights

    def load_and_overwrite(model: Any, *args: Any, **options: Any) -> Any:
        loaded = load_weights(model, *args, **options)
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight.data)
        return loaded

    Qwen2ForCausalLM.load_weights = load_and_overwrite


def _tools_with_defaults() -> None:
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat

    render = OpenAIServingChat._apply_jinja_template

    def render_with_defaults(serving: Any, request: Any, tools: Any, *args: Any, **options: Any) -> Any:
        for tool in tools or ():
            tool["function"].setdefault("strict", False)
            tool.setdefault("defer_loading", None)
        return render(serving, request, tools, *args, **options)

    OpenAIServingChat._apply_jinja_template = render_with_defaults


def _ignore(parameter: str, neutral: float | None) -> None:
    from sglang.srt.sampling.sampling_params import SamplingParams

    normalize = SamplingParams.normalize

    def normalize_without_it(parameters: Any, *args: Any, **options: Any) -> Any:
        setattr(parameters, parameter, neutral)
        return normalize(parameters, *args, **options)

    SamplingParams.normalize = normalize_without_it


_BUGS: dict[str, Callable[[], None]] = {
    "sglang-gemma3-unscaled-rope": _gemma3_without_scaling,
    "sglang-untied-head-overwritten": _head_always_tied,
    "sglang-tool-defaults-in-prompt": _tools_with_defaults,
    "sglang-logit-bias-ignored": partial(_ignore, "logit_bias", None),
    "sglang-repetition-penalty-ignored": partial(_ignore, "repetition_penalty", 1.0),
}
