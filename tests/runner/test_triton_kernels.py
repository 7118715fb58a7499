"""4-bit weights and an FP8 KV cache, on the Triton kernels that vLLM has for GPUs. They run in Triton's interpreter."""

import json

import pytest

from tests import quantised, tiny
from tests.planted import TRITON_KERNELS, fault
from tests.runner.test_healthy import passes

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
