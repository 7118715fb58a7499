"""Checkpoints with the trait that a report turns on. They are built once, into the cache."""

import json
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import quantised
from llm_parity.checkpoints.writer import write_json
from suites.variants import INSTRUCT, built, edit_json, rewrite, shallow, train_adapter, with_files

_END_OF_TEXT = "<|endoftext|>"


def with_rope(name: str, context: int, **rope: Any) -> Path:
    """Four of SmolLM2's layers, with other settings of RoPE."""

    def build(folder: Path) -> None:
        config = json.loads((with_files(shallow(), folder) / "config.json").read_text())
        del config["rope_scaling"]
        rope_parameters = {"rope_theta": config.pop("rope_theta"), **rope}
        config |= {"max_position_embeddings": context, "rope_parameters": rope_parameters}
        write_json(folder / "config.json", config)

    return built(name, build, shallow(), context, rope)


def rslora_adapter() -> Path:
    """On four of SmolLM2's layers, which it names by their path."""
    return built("rslora", lambda folder: train_adapter(shallow(), folder, use_rslora=True), shallow(), str(shallow()))


def gptq_v2() -> Path:
    """The second format of GPTQ stores a zero point as it is, where the first stores one less."""

    def raise_zero_points(table: dict[str, Any]) -> None:
        for name in table:
            if name.endswith(".qzeros"):
                table[name] = table[name] + 0x11111111

    def build(folder: Path) -> None:
        quantised.write(find(str(shallow())), folder, "gptq")
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        first = folder.rename(folder.with_name("first-format"))
        rewrite(first, folder, raise_zero_points, {"quantization_config": settings | {"checkpoint_format": "gptq_v2"}})

    return built("gptq-v2", build, shallow())


def bos_in_tokenizer_and_template() -> Path:
    """As in Llama 3, both put it in front."""
    bos, text = {"SpecialToken": {"id": _END_OF_TEXT, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {_END_OF_TEXT: {"id": _END_OF_TEXT, "ids": [0], "tokens": [_END_OF_TEXT]}}
    adding = {"type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text], "special_tokens": special}
    template = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"

    def build(folder: Path) -> None:
        edit_json(with_files(shallow(), folder) / "tokenizer.json", post_processor=adding)
        edit_json(folder / "tokenizer_config.json", chat_template=template, tokenizer_class="PreTrainedTokenizerFast")

    return built("bos-in-both", build, shallow())


def turn_end_in_generation_config() -> Path:
    """As in Llama 3, the token that ends a turn is not the tokenizer's EOS. It takes every layer to end a turn."""

    def build(folder: Path) -> None:
        edit_json(
            with_files(INSTRUCT, folder) / "generation_config.json", eos_token_id=[0, 2], _from_model_config=False
        )
        edit_json(folder / "config.json", eos_token_id=0)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            edit_json(folder / name, eos_token=_END_OF_TEXT)

    return built("two-stop-tokens", build, find(INSTRUCT).fingerprint)
