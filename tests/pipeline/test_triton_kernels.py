"""4-bit weights and FP8, on the Triton kernels that vLLM has for GPUs. They run in Triton's interpreter."""

import json

import pytest

from suites.findings import said
from tests import quantised, tiny
from tests.pipeline.test_healthy import passes
from tests.planted import TRITON_KERNELS, fault, planted

pytestmark = [pytest.mark.engine, pytest.mark.slow]
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
SHORT = {"dtype": "float16", "prompts": ["The cat sat on", "One, two, three"], "max_tokens": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 1024}
    return tiny.write("llama", tmp_path_factory.mktemp("models") / "tiny", num_hidden_layers=3, **sizes)


@pytest.fixture
def planting(check, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "triton-faults.json"

    def run(model, *faults, **options):
        file.write_text(json.dumps(faults))
        return check(model, **SHORT, engine_env=TRITON_KERNELS | {"PLANTED_FILE": str(file)}, **options)

    return run


@pytest.mark.parametrize(
    ("format_", "wrong"),
    [
        ("awq", fault("zero_point", module=f"{ATTENTION}.o_proj")),
        ("gptq", fault("group_order", module=f"{MLP}.down_proj")),
    ],
    ids=["zero point", "group order"],
)
def test_4_bits_pass_and_have_their_faults_located(planting, model, format_, wrong):
    passes(planting(model, format=format_))
    result = planting(model, wrong, format=format_)
    assert result.first_fault == wrong["module"].rpartition(".")[0]
    assert [found.where for found in result.errors if found.check == "weights"] == [f"{wrong['module']}.weight"]


def test_a_kv_cache_in_fp8_passes_and_has_a_wrong_scale_located(planting, model):
    options = {"engine_arg": {"kv_cache_dtype": "fp8"}}
    passes(planting(model, **options))
    assert planting(model, fault("cache_scale", module=ATTENTION, by=1.02), **options).first_fault == ATTENTION


def test_mixed_groups_with_zero_points_and_a_scaled_kv_cache(planting, model, tmp_path):
    groups = quantised.group("W8A8"), quantised.group("W4A16_ASYM", ["re:.*mlp"], group_size=64)
    passes(planting(quantised.write(model, tmp_path / "copy", *groups, cache_scale=0.05)[0]))


def test_with_queries_in_fp8_too_as_in_the_usual_attention_of_gpus(planting, model):
    options = {"engine_arg": planted(fault("queries_in_fp8"), kv_cache_dtype="fp8")["engine_arg"]}
    passes(planting(model, **options))
    assert planting(model, fault("cache_scale", module=ATTENTION, by=1.25), **options).first_fault == ATTENTION


WHOLE_BLOCKS = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}


@pytest.mark.parametrize("how", [(), (fault("scales_in_powers_of_two"),)], ids=["exact", "as DeepGEMM"])
def test_fp8_in_blocks_passes_and_has_a_wrong_scale_located(planting, tmp_path, how):
    model = tiny.write("llama", tmp_path / "model", max_position_embeddings=1024, **WHOLE_BLOCKS)
    copy, _ = quantised.write(model, tmp_path / "copy", quantised.group("FP8_BLOCK"))
    options = {"engine_arg": planted(*how)["engine_arg"]}
    passes(planting(copy, **options))
    result = planting(copy, fault("layer_scale", module=f"{MLP}.down_proj", by=1.02), **options)
    assert [found.where for found in result.errors if found.check == "weights"] == [f"{MLP}.down_proj.weight"]


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK"])
def test_fp8_experts_pass_and_have_a_wrong_scale_located(planting, tmp_path, preset):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = tiny.write("qwen3_moe", tmp_path / "model", max_position_embeddings=1024, **WHOLE_BLOCKS, **experts)
    copy, _ = quantised.write(model, tmp_path / "copy", quantised.group(preset), ignore=["lm_head", "re:.*mlp.gate$"])
    assert "TritonExperts" in said(passes(planting(copy)), "kernels")
    result = planting(copy, fault("expert_scales", module=MLP, expert=1, by=1.25))
    assert (result.verdict, result.first_fault) == ("diverged", MLP)
