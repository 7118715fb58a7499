"""A fine-tune whose effect is mostly gone fails, with the share that is left and with what took the rest."""

import re
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llm_parity.checkpoints.inspection import inspect
from llm_parity.records.finding import errors_in
from llm_parity.repair.copy import repair
from suites.findings import said
from suites.variants import rewrite, train_adapter
from tests.planted import planted

engine, slow = pytest.mark.engine, pytest.mark.slow
SHORT = {"prompts": ["Bread rises in a warm kitchen because", "def median(values):"]}


@pytest.fixture(scope="module")
def adapter(small, tmp_path_factory):
    return train_adapter(small, tmp_path_factory.mktemp("adapter"), targets=("q_proj", "v_proj", "down_proj"))


def scaled(adapter, folder, by, only=""):
    def change(table):
        for name in table:
            table[name] *= by if "lora_B" in name and only in name else 1

    return rewrite(adapter, folder, change)


def merged(base, adapter, folder, **loading):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(base, **{"dtype": torch.bfloat16, "device_map": "cpu"} | loading)
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(folder)
    return folder


def share_in(text):
    return int(re.search(r"(\d+)%", text)[1])


@engine
@slow
def test_a_whole_update_passes_served_apart_or_merged(check, small, adapter, tmp_path):
    apart = check(adapter, **SHORT)
    assert (apart.verdict, apart.metrics["update_share"]) == ("pass", pytest.approx(1, abs=0.1))
    assert check(merged(small, adapter, tmp_path / "merged"), reference=adapter, **SHORT).verdict == "pass"


@engine
@slow
@pytest.mark.parametrize("options", [{}, {"reference_format": "bnb-nf4"}], ids=str)
def test_a_merge_into_4_bits_fails_and_the_engine_is_not_blamed(check, small, adapter, tmp_path, options):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    weak = scaled(adapter, tmp_path / "weak", 0.5)
    result = check(
        merged(small, weak, tmp_path / "merged", quantization_config=nf4), reference=weak, **SHORT, **options
    )
    assert (result.verdict, [finding.code for finding in result.errors]) == ("diverged", ["update-lost"])
    assert share_in(said(result, "update-lost")) < 25
    assert "quantised weights" in said(result, "update-lost")


@engine
@slow
@pytest.mark.parametrize(
    ("by", "only", "words"), [(0.25, "", "Only 25%"), (0, "layers.2.mlp", "model.layers.2.mlp.down_proj")]
)
def test_a_merge_with_too_small_a_scale_or_without_one_module_fails(check, small, adapter, tmp_path, by, only, words):
    copy = merged(small, scaled(adapter, tmp_path / "other", by, only), tmp_path / "merged")
    assert words in said(check(copy, reference=adapter, **SHORT), "update-lost", "error")


@engine
@slow
def test_an_update_below_rounding_fails_and_a_repair_keeps_it(check, small, adapter, tmp_path):
    tiny_update = scaled(adapter, tmp_path / "weak", 0.002)
    assert "rounding to bfloat16" in said(check(tiny_update, **SHORT), "update-lost", "error")
    rounded = check(merged(small, tiny_update, tmp_path / "merged"), reference=tiny_update, **SHORT)
    assert "float32" in said(rounded, "update-lost", "error")
    repair(str(tiny_update), tmp_path / "repaired", merge=True)
    options = {"reference": tiny_update, **SHORT}
    assert check(tmp_path / "repaired", dtype="float32", **options).verdict == "pass"
    assert "--dtype float32" in said(check(tmp_path / "repaired", dtype="bfloat16", **options), "update-lost", "error")


@engine
@slow
def test_a_setting_that_leaves_the_adapters_modules_out_is_named(check, small, tmp_path):
    adapter = train_adapter(small, tmp_path, targets=("down_proj",))
    result = check(adapter, **SHORT, **planted(lora_target_modules=["qkv_proj"]))
    assert "lora_target_modules" in said(result, "adapter-ignored", "error")


@pytest.mark.parametrize("config", [{"lora_alpha": 0}, {"alpha_pattern": {"q_proj": 0, "v_proj": 0}}], ids=str)
def test_an_alpha_of_zero_is_an_error(tiny_model, tmp_path, config):
    adapter = train_adapter(tiny_model, tmp_path / "adapter")
    assert not errors_in(inspect(str(adapter)))
    (finding,) = errors_in(inspect(str(rewrite(adapter, tmp_path / "silent", config=config))))
    assert (finding.code, finding.severity, "0%" in finding.message) == ("adapter-zero", "error", True)


@pytest.mark.parametrize(("by", "dtype"), [(1, "bfloat16"), (0.001, "float32")])
def test_a_repair_writes_float32_only_where_rounding_would_remove_the_update(tiny_model, tmp_path, by, dtype):
    adapter = scaled(train_adapter(tiny_model, tmp_path / "adapter"), tmp_path / "scaled", by)
    repair(str(adapter), tmp_path / "out", merge=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == getattr(torch, dtype)
