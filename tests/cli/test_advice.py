"""The first line says whose the fault is, and the next step works when it is followed."""

import shlex

import pytest
from transformers import AutoTokenizer

import llm_parity
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import derive
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.inspection import inspect
from llm_parity.checkpoints.inspection.gguf_vocabulary import inspect_vocabulary
from llm_parity.pipeline.explain.known_bugs import with_known_bug
from llm_parity.records.finding import error
from llm_parity.report import diagnosis
from llm_parity.workloads.prompt_file import read_with_notes
from suites.architectures.seeded import seeded
from suites.findings import said
from suites.variants import INSTRUCT, edit_json, rewrite, shallow, train_adapter, with_files
from tests.stored import failing

engine, slow = pytest.mark.engine, pytest.mark.slow
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
SHORT = ("--scenario", "plain", "--max-tokens", 4)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def first_lines(ran):
    """The cause, and the words of the next step."""
    cause, second, *_ = [*ran.text.splitlines(), ""]
    return cause, shlex.split(second)[2:] if second.startswith("Next: ") else None


@engine
@pytest.mark.slow
def test_an_adapters_own_template_is_shown_and_the_next_step_passes(cli, tmp_path):
    adapter = train_adapter(shallow(INSTRUCT), tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(shallow(INSTRUCT))
    tokenizer.chat_template = "{% for m in messages %}### {{ m.role }}: {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(adapter)
    cause, command = first_lines(cli("check", adapter, *SHORT))
    assert all(words in cause for words in ("another chat template", "'<|im_start|>", "'### ", "in the settings"))
    assert cli(*command).code == 0


@engine
@slow
@pytest.mark.parametrize(
    ("argument", "targets"),
    [
        ('lora_target_modules=["qkv_proj"]', ["down_proj"]),
        ('hf_overrides={"rope_parameters":{"rope_type":"default","rope_theta":10000}}', None),
    ],
)
def test_the_users_own_argument_is_named_and_taken_out(cli, small, tmp_path, argument, targets):
    model = train_adapter(small, tmp_path / "adapter", targets=targets) if targets else small
    cause, command = first_lines(cli("check", model, *SHORT, "--engine-arg", argument))
    assert f"your argument {argument.partition('=')[0]}=" in cause
    assert cli(*command).code == 0


@engine
@slow
def test_a_head_that_was_merged_into_the_embedding_is_untied(cli, small, tmp_path):
    adapter = train_adapter(small, tmp_path / "adapter", targets=["q_proj", "lm_head"])
    assert cli("repair", adapter, "--merge", "--out", tmp_path / "untied").code == 0

    def tie(table):
        table["model.embed_tokens.weight"] = table.pop("lm_head.weight")

    tied = rewrite(tmp_path / "untied", tmp_path / "tied", tie, {"tie_word_embeddings": True})
    cause, command = first_lines(cli("check", tied, "--reference", adapter, *SHORT))
    assert ("The head is tied" in cause, "in the model's files" in cause, cli(*command).code) == (True, True, 0)
    assert cli("check", command[-1], "--reference", adapter, *SHORT).code == 0


@engine
@slow
def test_a_known_bug_gets_its_link_and_still_fails(cli, small):
    ran = cli("check", small, "--scenario", "mixed-adapters", "--max-tokens", 2, "--dtype", "float32")
    cause, command = first_lines(ran)
    assert (ran.code, cause.endswith("The fault is the engine's."), command[0]) == (1, True, "bisect")
    assert "vllm/issues/48421" in ran.text.splitlines()[2]


@engine
@slow
def test_a_default_penalty_is_said_to_act_in_generate_and_not_in_vllms_class(check, small, tmp_path):
    edit_json(with_files(small, tmp_path / "model") / "generation_config.json", repetition_penalty=1.1)
    text = said(check(tmp_path / "model"), "sampling-defaults")
    assert "generate applies them" in text and "Python class does not" in text


@pytest.mark.parametrize(("version", "is_known"), [("0.30.0", True), ("0.33.0", False)])
def test_a_bug_that_is_fixed_leads_to_that_release(version, is_known):
    cause = error("logits", "stale-prefix-cache", "Cached tokens are stale.").but(is_cause=True)
    result = failing().but(findings=(cause,), next_step="", engine=failing().engine.but(version=version))
    result = with_known_bug(result, "llama")
    assert ("fixed in 0.31.0" in diagnosis.diagnosis(result), "vllm==0.31.0" in result.next_step) == (is_known,) * 2


def test_a_case_with_no_judgement_is_not_told_to_run_again(tiny_model):
    (case,) = llm_parity.check(tiny_model, engine_python="false").cases
    assert (case.verdict, "Next:" in diagnosis.diagnosis(case)) == ("inconclusive", False)


@pytest.mark.parametrize("settings", [NF4, AWQ], ids=["bnb", "awq"])
def test_a_stale_quantization_config_is_removed(cli, model, settings):
    edit_json(model / "config.json", quantization_config=settings)
    cause, command = first_lines(cli("inspect", model))
    assert ("no tensor is quantised" in cause, cli(*command).code) == (True, 0)
    assert "Errors: 0. Warnings: 0." in cli("inspect", command[-1]).text


def test_ropes_new_spelling_is_warned_of_and_repaired(cli, model):
    edit_json(model / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    assert "transformers 4" in first_lines(cli("inspect", model))[0]
    assert cli("repair", model, "--out", "copy").code == 0
    assert (find("copy").config["rope_theta"], find("copy").config["rope_scaling"]["factor"]) == (5e5, 2)
    assert "Warnings: 0." in cli("inspect", "copy").text


def test_keys_of_the_language_model_alone_are_not_said_to_be_lost_in_peft(small, tmp_path):
    adapter = train_adapter(small, tmp_path / "adapter")
    (finding,) = (f for f in inspect(str(adapter), str(seeded("gemma3"))) if f.code == "adapter-key-unmatched")
    assert ("language model alone" in finding.message, "PEFT" in finding.message) == (True, False)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"chat_template.jinja": "{{ a }}", "tokenizer_config.json": {"chat_template": "{{ b }}"}}, "chat template"),
        ({"special_tokens_map.json": {"eos_token": "ab"}}, "eos_token"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"0": {"content": "<stop>"}}}}, "token 0"),
        ({"generation_config.json": {"eos_token_id": 5}}, "eos_token_id"),
        ({"config.json": {"rope_theta": 5e5}}, "base of RoPE"),
        ({}, None),
    ],
)
def test_files_that_disagree_are_named(model, files, words):
    for name, content in files.items():
        edit_json(model / name, **content) if isinstance(content, dict) else (model / name).write_text(content)
    named = [words in finding.message for finding in inspect(str(model)) if finding.code == "files-disagree"]
    assert named == [True] * bool(words)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("tokenizer.ggml.merges", lambda merges: merges[::-1]),
        ("tokenizer.ggml.token_type", lambda types: [1] * len(types)),
        ("tokenizer.ggml.add_bos_token", lambda _: True),
        ("tokenizer.ggml.add_eos_token", lambda _: True),
        ("tokenizer.chat_template", lambda _: "{{ another }}"),
        (None, None),
    ],
)
def test_each_field_of_a_ggufs_vocabulary_is_audited(key, change, monkeypatch):
    original = find(str(shallow(INSTRUCT)))
    copy = GgufWeights(derive("gguf", original, print), original)
    read = copy.metadata
    monkeypatch.setattr(copy, "metadata", lambda name: change(read(name)) if name == key else read(name))
    assert [finding.where for finding in inspect_vocabulary(copy, original)] == [key] * bool(key)


@pytest.mark.parametrize("text", ["sep=,\r\nprompt,n\r\na;b,1\r\n", '\ufeff"sep=|"\nn|prompt\n1|a;b\n'])
def test_excels_first_line_is_no_header(tmp_path, text):
    (tmp_path / "p.csv").write_text(text, newline="")
    assert [prompt.prompt for prompt in read_with_notes(tmp_path / "p.csv")[0]] == ["a;b"]
