"""On real vLLM: what the harness cannot compare is no pass, and what is not the engine's doing is not blamed on it."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import llm_parity
from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from suites.findings import said
from suites.layouts import in_layout
from suites.variants import SMOL, edit_json, rewrite, train_adapter
from tests import tiny
from tests.planted import fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
PYTHIA = "EleutherAI/pythia-70m"


def test_nan_in_an_adapter_is_named(check, small, tmp_path):
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"
    adapter = train_adapter(small, tmp_path / "adapter")
    result = check(rewrite(adapter, tmp_path / "nan", lambda table: table[name][0, 0].fill_(math.nan)))
    assert result.verdict in ("diverged", "gibberish")
    assert name in said(result, "tensor-not-finite", "error")


def test_probes_that_fail_are_no_pass_and_no_fault(check, small):
    result = check(small, **planted(fault("hooks_passed_by", module="model.layers.1.input_layernorm")))
    assert (result.verdict, result.checks["layers"], result.checks["logits"]) == ("inconclusive", "not-run", "passed")
    assert "probes do not fit" in said(result, "not-compared")


@slow
def test_blocks_that_no_probe_sees_are_judged_with_their_layers(check, small):
    hidden = [fault("called_directly", module=f"model.layers.{layer}.mlp") for layer in range(4)]
    result = check(small, **planted(*hidden))
    assert (result.verdict, result.coverage.level) == ("pass", "layers")


@slow
def test_pythia_passes_in_float16_where_eager_attention_overflows(check):
    result = check(PYTHIA, dtype="float16", max_tokens=32, require="all")
    assert result.verdict == "pass", result.findings
    assert "dtype-ruins-model" not in [finding.code for finding in result.findings]


@slow
def test_pythia_is_ruined_by_bfloat16_and_that_is_said(check):
    result = check(PYTHIA, dtype="bfloat16", max_tokens=32)
    assert (result.verdict, result.coverage.level) == ("pass", "blocks")
    assert "bfloat16 ruins this model" in said(result, "dtype-ruins-model", "warning")


def nf4_copy(source, folder):
    return shutil.copytree(formats.derive("bnb-nf4", find(str(source)), str).folder, folder)


@slow
def test_a_bnb_copy_is_held_to_the_originals_config(check, small, tmp_path):
    copy = nf4_copy(small, tmp_path / "copy")
    assert check(copy, reference=small).verdict == "pass"
    edit_json(copy / "config.json", rope_theta=10_000)
    result = check(copy, reference=small)
    assert result.verdict == "diverged"
    assert "rope" in said(result, "config-differs")


@slow
def test_a_bnb_copy_of_other_weights_fails_as_transformers_saves_it(check, tmp_path):
    from transformers import BitsAndBytesConfig

    def saved_as_nf4(source, folder):
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        AutoModelForCausalLM.from_pretrained(source, quantization_config=nf4, device_map="cpu").save_pretrained(folder)
        return folder

    original, name = in_layout("granite"), "model.layers.1.mlp.down_proj.weight"
    assert check(saved_as_nf4(original, tmp_path / "true"), reference=original).verdict == "pass"
    other = rewrite(original, tmp_path / "other", lambda table: table[name].mul_(1.5))
    result = check(saved_as_nf4(other, tmp_path / "untrue"), reference=original)
    assert result.verdict == "diverged"
    assert name in said(result, "conversion-tensor")


@pytest.mark.parametrize(
    "settings",
    [{"max_position_embeddings": 96}, pytest.param({"seq_length": 96}, marks=slow), pytest.param({}, marks=slow)],
    ids=["in the config", "under another key", "in the tokenizer"],
)
def test_a_model_with_a_short_context_runs(check, tmp_path, settings):
    tiny.write("llama", tmp_path, **{"head_dim": 32, "max_position_embeddings": 1024} | settings)
    if not settings:
        edit_json(tmp_path / "tokenizer_config.json", model_max_length=96)
    result = check(tmp_path, prompts=["The cat sat on"])
    assert result.verdict == "pass", result.findings


@slow
def test_a_case_that_never_hit_the_prefix_cache_is_no_pass_when_it_is_repeated(cli, small, tmp_path):
    options = ("--scenario", "prefix-cache", "--engine-arg", "enable_prefix_caching=false", "--max-tokens", 2)
    assert cli("check", small, *options, "--out", tmp_path / "first").code == 125
    assert cli("rerun", tmp_path / "first", "--out", tmp_path / "again").code == 125
    assert llm_parity.load_report(tmp_path / "again").cases[0].checks["scenario"] == "not-run"


@pytest.mark.parametrize("layers", [[1], pytest.param([0, 1], marks=slow)], ids=["one layer", "every layer"])
def test_a_probe_of_experts_that_raises_is_no_pass(check, tmp_path, layers):
    model = tiny.write("mixtral", tmp_path, head_dim=32, max_position_embeddings=1024)
    broken = [fault("experts_need_a_step", module=f"model.layers.{layer}") for layer in layers]
    result = check(model, prompts=["The cat sat on"], **planted(*broken))
    assert (result.verdict, result.checks["weights"]) == ("inconclusive", "not-run")
    assert "AttributeError: planted: no such method" in said(result, "not-compared")


@slow
@pytest.mark.parametrize("count", [1, 3])
def test_layers_that_do_not_pair_are_a_gap(check, small, count):
    names = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
    hidden = [
        fault("called_directly", module=f"model.layers.{layer}.{name}")
        for layer in range(1, 1 + count)
        for name in names
    ]
    result = check(small, **planted(*hidden))
    assert (result.verdict, result.checks["layers"]) == ("inconclusive", "not-run")


def test_an_error_in_our_own_code_is_not_the_engines(check, small, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import transformers\ntransformers.GenerationMixin.generate = None")
    result = check(small, engine="transformers", engine_env={"PYTHONPATH": str(tmp_path)})
    assert (result.verdict, "llm-parity's own code" in said(result, "inconclusive")) == ("inconclusive", True)


@slow
def test_two_positions_do_not_show_that_a_dtype_ruins_a_model(check):
    result = check(SMOL, prompts=["Hello"], max_tokens=2)
    assert (result.verdict, [finding.code for finding in result.findings if "ruins" in finding.code]) == ("pass", [])


@slow
def test_a_derived_adapter_follows_its_base_to_another_folder(cli, tmp_path):
    model = tiny.write("llama", tmp_path / "before" / "model", head_dim=32, max_position_embeddings=1024)
    assert cli("record", model, "--format", "lora", "--max-tokens", 2, "--out", tmp_path / "capture").code == 0
    moved = (tmp_path / "before").rename(tmp_path / "after") / "model"
    assert cli("judge", tmp_path / "capture", "--model", moved, "--out", tmp_path / "judged").code == 0
    assert cli("check", moved, "--format", "lora", "--max-tokens", 2, "--out", tmp_path / "run").code == 0
    assert formats.seeded_adapter(find(str(moved)), 0, str).config["base_model_name_or_path"] == str(moved)
