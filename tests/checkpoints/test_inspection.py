import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from llm_parity.checkpoints import formats, gguf_layout
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import gguf_file
from llm_parity.checkpoints.inspection import inspect
from llm_parity.checkpoints.inspection.codes import CODES
from llm_parity.checkpoints.writer import write_tensors
from suites.variants import add_consolidated, edit_json, rewrite, train_adapter
from tests import tiny

TENSOR = "model.layers.1.self_attn.k_proj.weight"


def codes(folder, base=None):
    return {finding.code for finding in inspect(str(folder), base and str(base))}


def changed(change):
    return lambda model: rewrite(model, model.parent / "copy", change)


def configured(file="config.json", **changes):
    return lambda model: edit_json(model / file, **changes)


def sharded(damage):
    def build(model):
        folder = rewrite(model, model.parent / "copy", shard_bytes=8e4)
        damage(folder, folder / "model.safetensors.index.json")
        return folder

    return build


def duplicate(folder, index):
    checkpoint = find(str(folder))
    last = checkpoint.weight_files[-1]
    names = [*checkpoint.tensors_in(last), "model.embed_tokens.weight"]
    write_tensors(folder, [(name, checkpoint.read(name).clone()) for name in names], last)


def without_scales(model):
    quantised = formats.derive("bnb-nf4", find(str(model)), print).folder
    return rewrite(quantised, model.parent / "copy", lambda table: table.pop(f"{TENSOR}.nested_absmax"))


def spare_set(folder, index):
    edit_json(add_consolidated(folder) / "params.json")


MODEL_FAULTS = {
    "tensor-missing": changed(lambda table: table.pop(TENSOR)),
    "tensor-unexpected": changed(lambda table: table.update({"model.layers.9.x.weight": torch.ones(1)})),
    "tensor-shape": configured(intermediate_size=96),
    "tensor-duplicated": sharded(duplicate),
    "tied-head-differs": changed(
        lambda table: table.update({"lm_head.weight": table["model.embed_tokens.weight"] * 2})
    ),
    "index-mismatch": sharded(lambda folder, index: next(folder.glob("model-00001*")).unlink()),
    "index-missing": sharded(lambda folder, index: index.unlink()),
    "two-weight-sets": add_consolidated,
    "spare-weight-set": sharded(spare_set),
    "stray-bin": lambda model: (model / "training_args.bin").touch(),
    "pickled-weights": lambda model: rewrite(model, model.parent / "copy", file="pytorch_model.bin"),
    "bnb-state": without_scales,
    "config-architecture": configured(architectures=["GemmaForCausalLM"]),
    "config-encoding": lambda model: (
        (model / "config.json").write_text((model / "config.json").read_text(), "utf-8-sig") and None
    ),
    "layout-unknown": configured(model_type="of_its_own"),
    "tokenizer-missing": lambda model: (model / "tokenizer.json").unlink(),
    "tokenizer-too-large": configured("added_tokens.json", new=999),
    "special-token-range": configured("generation_config.json", eos_token_id=[0, 999]),
    "eos-mismatch": configured("generation_config.json", eos_token_id=5),
    "rope-policy": configured(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "file-unreadable": lambda model: (model / "model.safetensors").write_bytes(b"x" * 20) and None,
}


def test_a_healthy_model_has_no_finding(model):
    assert codes(model) == set()


@pytest.mark.parametrize("code", MODEL_FAULTS)
def test_each_fault_of_a_model_is_found(model, code):
    assert code in codes(MODEL_FAULTS[code](model) or model)


def zeroed(table):
    for key in filter(re.compile("lora_B").search, table):
        table[key].zero_()


def renamed(table):
    for key in list(table):
        table[key.replace("model.model.", "model.language_model.model.")] = table.pop(key)


ADAPTER_FAULTS = {
    "adapter-zero": ({}, changed(zeroed)),
    "adapter-key-unmatched": ({}, changed(renamed)),
    "adapter-pair-incomplete": ({}, changed(lambda table: table.popitem())),
    "adapter-shape": ({}, changed(lambda table: table.update({key: value[:4, :4] for key, value in table.items()}))),
    "adapter-not-lora": ({}, configured("adapter_config.json", peft_type="IA3")),
    "base-not-found": ({}, configured("adapter_config.json", base_model_name_or_path="/no/such/base")),
    "adapter-feature": ({"use_dora": True}, None),
    "adapter-rank": ({"r": 32}, None),
    "adapter-extra-equal": ({"save_embeddings": True}, None),
    "adapter-extra-changed": ({"save_embeddings": True, "change_rows": True}, None),
    "adapter-vocabulary-larger": ({"save_embeddings": True, "new_tokens": 2}, None),
    "adapter-tokens-unsaved": ({"save_embeddings": False, "new_tokens": 2}, None),
}


def test_a_healthy_adapter_is_only_said_to_be_one(tiny_model, tmp_path):
    assert codes(train_adapter(tiny_model, tmp_path)) == {"adapter-folder"}


@pytest.mark.parametrize("code", ADAPTER_FAULTS)
def test_each_fault_of_an_adapter_is_found_and_no_other(tiny_model, tmp_path, code):
    training, damage = ADAPTER_FAULTS[code]
    adapter = train_adapter(tiny_model, tmp_path / "adapter", **training)
    assert codes((damage and damage(adapter)) or adapter) - {"adapter-folder"} == {code}


def test_a_gguf_whose_rows_were_not_permuted_is_located(tiny_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gguf_layout, "permuted_heads", lambda model, name: None)
        gguf_file.write(find(str(tiny_model)), tmp_path, "Q8_0")
    findings = inspect(str(tmp_path / gguf_file.FILE), str(tiny_model))
    assert [found.where.split(".")[-2] for found in findings] == ["q_proj", "k_proj"] * 2
    assert "blk.0.attn_q.weight" in findings[0].message
    assert "not permuted" in findings[0].message


def test_a_gguf_with_other_settings_or_tokens_is_found_out(tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    edit_json(other / "config.json", rope_parameters={"rope_theta": 5e5})
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<end>", "<stop>"))
    gguf_file.write(find(str(other)), tmp_path, "F16")
    assert codes(tmp_path / gguf_file.FILE, tiny_model) == {"conversion-metadata", "conversion-tokenizer"}


def test_the_command_prints_json_and_exits_1_on_an_error(cli, model):
    assert json.loads(cli("inspect", model, "--json").text) == {"findings": []}
    ran = cli("inspect", add_consolidated(model), "--json")
    assert (ran.code, json.loads(ran.text)["findings"][0]["code"]) == (1, "two-weight-sets")


def test_the_docs_list_every_code_with_its_severity():
    page = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    assert [name for name, code in CODES.items() if f"| `{name}` | {code.severity}" not in page] == []


def test_experts_are_seen_whatever_the_config_calls_them(tiny_model, tmp_path):
    experts = {"moe_k": 2, "moe_num_experts": 4, "moe_intermediate_size": 32}
    assert find(str(tiny.write("ernie4_5_moe", tmp_path, **experts))).has_experts
    assert not find(str(tiny_model)).has_experts
