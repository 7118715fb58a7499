"""Reported faults of text in and out."""

import json

from suites.findings import said
from suites.variants import SMOL, edit_json, with_files


def test_bos_is_added_once(check, small, tmp_path):
    """vllm#55288. Both the tokenizer and the chat template put it in front."""
    bos, text = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}}
    adding = {"type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text], "special_tokens": special}
    edit_json(with_files(small, tmp_path) / "tokenizer.json", post_processor=adding)
    template = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template, tokenizer_class="PreTrainedTokenizerFast")
    plain, chat = (check(tmp_path, scenario=scenario).workload.requests[0].token_ids for scenario in ("plain", "chat"))
    assert plain[0] == chat[0] == 0 != chat[1]


def test_every_id_in_a_list_of_eos_ids_stops(check, tmp_path):
    """vllm#4180."""
    words = json.loads((with_files(SMOL, tmp_path) / "vocab.json").read_text())
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, 2, words["Ġthe"]], _from_model_config=False)
    assert check(tmp_path, scenario="stop").checks["text"] == "passed"


def test_sampling_defaults_are_reported_and_kept_out_of_the_check(check, small, tmp_path):
    """vllm#15281."""
    settings = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.5, "_from_model_config": False}
    edit_json(with_files(small, tmp_path) / "generation_config.json", **settings)
    assert "repetition_penalty=1.5" in said(check(tmp_path), "sampling-defaults", "warning")


def test_a_character_that_is_split_over_tokens_comes_out_whole(check):
    """vllm#48853."""
    result = check(SMOL, prompts=["🦀🦀🦀🦀🦀🦀", "鬱蒼鬱蒼鬱蒼鬱蒼"], max_tokens=12)
    assert any("" in text.tokens for text in result.evidence.texts), "no character was split, so this showed nothing"
