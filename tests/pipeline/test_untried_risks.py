"""What the usual prompts never meet is still checked, or else is not cleared."""

import shutil

import pytest
from transformers import AutoTokenizer

from llm_parity.checkpoints.find import find
from suites.findings import said
from suites.variants import VISION, with_files
from tests import tiny
from tests.planted import planted

engine, slow = pytest.mark.engine, pytest.mark.slow


def with_tokens(folder, tokens, rows):
    tiny.write("llama", folder, head_dim=32, max_position_embeddings=1024, vocab_size=258 + rows)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@engine
def test_a_token_without_a_row_fails_though_no_prompt_has_it(check, tmp_path):
    result = check(with_tokens(tmp_path, ["<tool_call>"], rows=0), prompts=["The cat sat on"])
    assert (result.verdict, "no harm" in said(result, "tokenizer-too-large", "error")) == ("diverged", False)


@engine
@slow
def test_every_added_token_and_every_prompt_is_tokenised(check, tmp_path):
    reserved = [f"<|reserved_{number}|>" for number in range(256)]
    base = with_tokens(tmp_path / "base", reserved, rows=256)
    renamed = with_tokens(tmp_path / "renamed", [*reserved[:100], "<think>", *reserved[101:]], rows=256)
    options = {"max_tokens": 1, **planted(tokenizer=str(base))}
    assert check(base, **options).verdict == "pass"
    assert "<think>" in " ".join(finding.message for finding in check(renamed, **options).errors)
    prompts = [*(f"Prompt {number}" for number in range(40)), "The last has <|reserved_255|>"]
    fewer = with_tokens(tmp_path / "fewer", reserved[:255], rows=256)
    assert check(fewer, prompts=prompts, **options).checks["text"] == "failed"


@pytest.fixture
def without_processor(tmp_path):
    folder = with_files(VISION, tmp_path / "model")
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    return folder


@slow
def test_inspect_fails_a_vision_model_without_its_processor(cli, without_processor):
    ran = cli("inspect", without_processor)
    assert (ran.code, "processor's files" in ran.text) == (1, True)
    for path in find(VISION).folder.glob("*processor_config.json"):
        shutil.copy(path, without_processor)
    assert cli("inspect", without_processor).code == 0


@slow
@engine
def test_and_so_does_a_check_unless_the_user_serves_text_alone(check, without_processor):
    result = check(without_processor, prompts=["Hello"])
    assert (result.verdict, bool(said(result, "processor-missing", "error"))) == ("load-failed", True)
    assert check(without_processor, prompts=["Hello"], **planted(language_model_only=True)).verdict == "pass"
