"""Mistakes from public bug reports. The first line names the cause, and the command on the second runs as printed."""

import json
import re
import shlex
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llm_parity
from llm_parity.checkpoints.find import find
from llm_parity.records.codes import EVERY_CODE
from suites.variants import INSTRUCT, edit_json, rewrite, shallow, train_adapter, with_files
from tests import tiny

on_engine = [pytest.mark.engine, pytest.mark.slow]
GATE = "model.layers.1.mlp.gate_proj.weight"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A printed command writes into the working folder."""
    (tmp_path / "work here").mkdir()
    monkeypatch.chdir(tmp_path / "work here")


def renaming(old, new):
    return lambda table: table.update({re.sub(old, new, key): table.pop(key) for key in list(table)})


def edited(base, folder, file, **changes):
    edit_json(with_files(base, folder) / file, **changes)
    return folder


def changed_adapter(base, folder, change=None, **lora):
    return rewrite(train_adapter(base, folder.with_name("trained"), **lora), folder, change)


def whole_state(base, folder):
    adapted = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), train_adapter(base, folder.with_name("trained"))
    )
    state = {key: values for key, values in adapted.state_dict().items() if "lm_head" not in key}
    return rewrite(base, folder, lambda table: table.clear() or table.update(state))


def with_nan(table):
    table[GATE][4:6] = float("nan")


def emptied(table):
    table.update({key: values.new_empty(0) for key, values in table.items()})


def sliced(table):
    table[GATE] = table[GATE].flatten()[:100]


def training_settings(base, folder, **settings):
    tokenizer = AutoTokenizer.from_pretrained(base, **settings)
    tokenizer("a", truncation=not settings, max_length=None if settings else 8)
    tokenizer.save_pretrained(rewrite(base, folder))
    return folder


def chat_with_other_stop(base, folder):
    with_files(shallow(INSTRUCT), folder)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit_json(folder / name, eos_token="<|endoftext|>")
    return folder


MENDABLE = {
    "compiled model": (lambda base, folder: rewrite(base, folder, renaming("^", "_orig_mod.")), "wrapper"),
    "a trainer's own wrapper": (lambda base, folder: rewrite(base, folder, renaming("^", "module.policy.")), "wrapper"),
    "checkpointed layers": (
        lambda base, folder: rewrite(base, folder, renaming(r"(layers\.\d+)", r"\1._checkpoint_wrapped_module")),
        "wrapper",
    ),
    "a wrapped adapter": (
        lambda base, folder: changed_adapter(
            base, folder, renaming(r"(layers\.\d+)(.*lora_.)", r"\1._fsdp_wrapped_module\2.policy")
        ),
        "match no module",
    ),
    "unmerged state": (whole_state, "PEFT model's whole state"),
    "tokenizer class": (
        lambda base, folder: edited(base, folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast"),
        "ThecapitalofFranceis",
    ),
    "eos after every prompt": (
        lambda base, folder: training_settings(base, folder, add_eos_token=True),
        "ends every prompt",
    ),
    "stored truncation": (training_settings, "truncation"),
    "turn end": (chat_with_other_stop, "'<|im_end|>' (token 2)"),
    "dora": (lambda base, folder: changed_adapter(base, folder, use_dora=True), "use_dora"),
}
LOST = {
    "nan": (lambda base, folder: rewrite(base, folder, with_nan), GATE),
    "zero3 adapter": (lambda base, folder: changed_adapter(base, folder, emptied), "ZeRO-3's shards were not gathered"),
    "zero3 model": (lambda base, folder: rewrite(base, folder, emptied), "ZeRO-3's shards were not gathered"),
    "fsdp model": (lambda base, folder: rewrite(base, folder, sliced), "FSDP's shards were not gathered"),
    "activated lora": (
        lambda base, folder: changed_adapter(base, folder, alora_invocation_tokens=[314], task_type="CAUSAL_LM"),
        "cannot be merged",
    ),
}


def printed(ran):
    """The first line of the result, and the command that follows it."""
    lines = ran.text.splitlines()
    command = next((shlex.split(line)[2:] for line in lines[:2] if line.startswith("Next: parity ")), None)
    return lines[0], command


def follow(cli, command):
    """Runs a repair as printed, and gives the folder of the check that it advises."""
    ran = cli(*command)
    assert ran.code == 0, ran.text
    return shlex.split(re.search("^Next: parity check (.*)", ran.text, re.M)[1])[0]


@pytest.mark.parametrize("name", MENDABLE)
def test_inspect_names_the_cause_and_its_command_mends_it(cli, small, tmp_path, name):
    make, words = MENDABLE[name]
    first, command = printed(cli("inspect", make(small, tmp_path / "my model")))
    assert words in first
    assert "Errors: 0. Warnings: 0." in cli("inspect", follow(cli, command)).text


@pytest.mark.parametrize("name", LOST)
def test_what_cannot_be_mended_is_named_and_no_repair_is_advised(cli, small, tmp_path, name):
    make, words = LOST[name]
    ran = cli("inspect", folder := make(small, tmp_path / "model"))
    assert (words in printed(ran)[0], "parity repair" in ran.text, "--base" in ran.text) == (True, False, False)
    assert cli("repair", folder, "--out", "copy").code == 1


@pytest.mark.parametrize("name", [pytest.param(name, marks=on_engine) for name in MENDABLE])
def test_check_leads_with_the_cause_and_the_mended_model_passes(cli, small, tmp_path, name):
    make, words = MENDABLE[name]
    ran = cli("check", make(small, tmp_path / "my model"), "--max-tokens", 4)
    first, command = printed(ran)
    assert words in first
    assert (ran.code == 0) == (name in ("stored truncation", "turn end"))
    assert cli("check", follow(cli, command), "--max-tokens", 4).code == 0


@pytest.mark.parametrize("name", [pytest.param(name, marks=on_engine) for name in LOST])
def test_check_leads_with_a_cause_that_cannot_be_mended(cli, small, tmp_path, name):
    make, words = LOST[name]
    ran = cli("check", make(small, tmp_path / "model"), "--max-tokens", 4)
    first, command = printed(ran)
    assert (words in first, ran.code) == (True, 125 if name == "activated lora" else 1), ran.text
    assert not re.search("overflow|parity repair|with --base", ran.text)
    assert command is None


@pytest.mark.engine
@pytest.mark.slow
def test_a_reply_that_runs_past_its_turn_fails(cli, tmp_path):
    folder = with_files(INSTRUCT, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit_json(folder / name, eos_token="<|endoftext|>")
    ran = cli("check", folder, "--scenario", "chat")
    assert (ran.code, "<|im_end|>" in printed(ran)[0]) == (1, True)


@pytest.mark.engine
@pytest.mark.slow
def test_a_merge_that_did_nothing(cli, small, tmp_path):
    adapter = train_adapter(small, tmp_path / "adapter")
    ran = cli("check", rewrite(small, tmp_path / "merged"), "--reference", adapter, "--max-tokens", 4)
    first, command = printed(ran)
    assert (ran.code, "Nothing was merged" in first) == (1, True)
    assert cli("check", follow(cli, command), "--reference", adapter, "--max-tokens", 4).code == 0


@pytest.mark.engine
@pytest.mark.slow
def test_an_overflow_names_its_block_and_a_dtype_that_passes(cli, small, tmp_path):
    def rescaled(table):
        table.update({key: values.float() for key, values in table.items()})
        table["model.layers.1.mlp.up_proj.weight"] *= 2**13
        table["model.layers.1.mlp.down_proj.weight"] /= 2**13

    ran = cli("check", rewrite(small, tmp_path / "model", rescaled), "--dtype", "float16", "--max-tokens", 4)
    first, command = printed(ran)
    assert ("overflows float16 in model.layers.1.mlp" in first, "times the file's values" in ran.text) == (True, False)
    assert cli(*command).code == 0


@pytest.mark.engine
@pytest.mark.slow
def test_an_adapter_with_a_new_token_leads_with_that_and_not_with_the_engines_error(cli, small, tmp_path):
    first, command = printed(
        ran := cli("check", train_adapter(small, tmp_path / "adapter", new_tokens=1), "--max-tokens", 4)
    )
    assert ("enlarge the vocabulary" in first, "name the adapter beside it" in ran.text) == (True, False)
    assert cli("check", follow(cli, command), "--max-tokens", 4).code == 0


def test_a_whole_state_is_merged_to_what_was_trained(cli, small, tmp_path):
    assert "ASSUMED lora_alpha 16" in cli("repair", whole_state(small, tmp_path / "state"), "--out", "one").text
    cli("repair", tmp_path / "trained", "--merge", "--out", "other")
    name = "model.layers.1.self_attn.v_proj.weight"
    assert torch.equal(find("one").read(name), find("other").read(name))


def test_rows_beyond_the_tokenizer_get_a_hint_and_padding_does_not(cli, tmp_path):
    odd, padded = (tiny.write("llama", tmp_path / str(size), vocab_size=size) for size in (259, 320))
    assert ("--reference" in printed(cli("inspect", odd))[0], "--reference" in cli("inspect", padded).text) == (
        True,
        False,
    )


@pytest.mark.parametrize("inner", ["checkpoint-1000", "final/merged"])
def test_a_model_one_folder_away_is_pointed_to(cli, tiny_model, tmp_path, inner):
    for name in ("checkpoint-500", inner):
        (tmp_path / "output" / name).parent.mkdir(parents=True, exist_ok=True)
        with_files(tiny_model, tmp_path / "output" / name)
    ran = cli("check", tmp_path / "output")
    assert (ran.code, printed(ran)[1]) == (2, ["check", str(tmp_path / "output" / inner)])


def test_a_folder_of_shards_says_how_to_gather_them(cli, tmp_path):
    (tmp_path / "global_step8").mkdir()
    (tmp_path / "global_step8" / "zero_pp_rank_0_mp_rank_00_model_states.pt").touch()
    assert "zero_to_fp32.py" in printed(cli("check", tmp_path))[0]


@pytest.mark.slow
def test_files_that_no_loader_reads_do_not_matter(cli, model):
    (model / "eval_results.json").write_bytes(b"\xef\xbb\xbf[1]")
    (model / "trainer_state.json").symlink_to("nowhere")
    assert "Errors: 0. Warnings: 0." in cli("inspect", model).text
    assert llm_parity.check(model, engine="transformers", max_tokens=2, prompts=["a b"]).verdict == "pass"
    assert cli("repair", model, "--out", "copy").code == 0


@pytest.mark.slow
def test_a_dense_hybrid_with_no_experts_runs(tmp_path):
    sizes = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64}
    folder = tiny.write(
        "granitemoehybrid", tmp_path / "dense", **sizes, layer_types=["mamba", "attention"], mamba_n_heads=8
    )
    assert llm_parity.check(folder, engine="transformers", max_tokens=2, prompts=["a b"]).verdict == "pass"


@pytest.mark.parametrize(
    ("architecture", "options", "words"),
    [
        ("LlamaForTokenClassification", (), "answers for each token"),
        ("LlamaModel", ("--engine", "transformers"), "Embeddings and scores are checked on"),
        ("LlamaModel", ("--scenario", "chat"), "this model does not generate"),
        ("LlamaForCausalLM", ("--scenario", "images"), "has no vision tower"),
        ("LlamaForCausalLM", ("--engine-arg", "runner=pooling"), "is a model that generates"),
    ],
)
def test_a_task_that_does_not_suit_is_bad_input(cli, model, architecture, options, words):
    edit_json(model / "config.json", architectures=[architecture])
    ran = cli("check", model, *options)
    assert (ran.code, words in " ".join(ran.text.split())) == (2, True), ran.text


def test_a_module_outside_the_checkpoint_is_refused(cli, model):
    (model / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "../a"}]))
    ran = cli("check", model)
    assert (ran.code, "outside its folder" in " ".join(ran.text.split())) == (2, True)


def test_every_code_is_listed_and_has_its_meaning_in_the_manual():
    package = Path(llm_parity.__file__).parent
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    used = re.findall(r'\b(?:(?:error|warning|info)\(\s*[\w".-]+, |file_finding\(\s*)"([a-z-]+)"', source)
    manual = (package.parents[1] / "docs" / "findings.md").read_text()
    assert len(used) > 100
    assert {*used} <= EVERY_CODE
    assert [code for code in EVERY_CODE if f"`{code}`" not in manual] == []
