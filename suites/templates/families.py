"""Real chat templates, from TRL's package, each with the parsers that vLLM documents for its model.

The weights and most of the vocabulary are SmolLM2's. The template's markers are added as tokens.
"""

import sys
from dataclasses import dataclass

from llm_parity.system import cache
from suites.chat_models import serve_command, with_template
from tests.rigs.installing import uv

TRL = "trl==1.21.0"
_TAGS = r"</?(?:think|tool_call|tool_response)>"
_BARS = r"<\|\w+\|>"


@dataclass(frozen=True)
class Family:
    tool_parser: str
    reasoning_parser: str | None = None
    markers: str = _TAGS
    end: str | None = None


FAMILIES = {
    "qwen2_5": Family("hermes"),
    "qwen3": Family("hermes", "qwen3"),
    "qwen3_thinking_2507": Family("hermes", "deepseek_r1"),
    "qwen3_coder": Family("qwen3_coder"),
    "qwen3_5_think": Family("qwen3_coder", "qwen3"),
    "nemotron_3_nano": Family("qwen3_coder", "nemotron_v3"),
    "llama3_1": Family("llama3_json", markers=_BARS, end="<|eot_id|>"),
    "glm4moe": Family("glm45", "glm45", f"{_TAGS}|{_BARS}|</?arg_(?:key|value)>", "<|observation|>"),
    "glm4_7": Family("glm47", "glm45", f"{_TAGS}|{_BARS}|</?arg_(?:key|value)>", "<|observation|>"),
    "olmo3_instruct": Family("olmo3", markers=r"</?function(?:s|_calls)>"),
    "lfm2_2_5_v2": Family("lfm2", markers=_BARS),
    "gemma4": Family("gemma4", "gemma4", r'<\|"\|>|<\|\w+\|?>|<\w+\|>', "<|tool_response>"),
    "mistral_nemo": Family("mistral", markers=r"\[/?[A-Z_]+\]", end="</s>"),
}


def template_of(name):
    def install(folder):
        uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, TRL)

    package = cache.entry("engines", TRL.replace("==", "-"), install)
    return (package / "trl" / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def model_of(name):
    family = FAMILIES[name]
    return with_template(template_of(name), name, family.markers, family.end, layers=(0,))


def command_of(name):
    return serve_command(model_of(name), FAMILIES[name].tool_parser, FAMILIES[name].reasoning_parser)
