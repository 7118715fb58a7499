"""Quantised formats on the real engine: healthy, with faults in the engine, and with faults in the file."""

import json

import pytest

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats.quantised import IN_4_BITS
from llm_parity.system import hardware
from suites.findings import said
from suites.variants import rewrite
from tests import quantised
from tests.calibrating import calibrated
from tests.pipeline.test_healthy import passes
from tests.planted import ENVIRONMENT, fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
HAS_4_BITS = hardware.has_gpu_or_avx512()
needs_avx512 = pytest.mark.skipif(not HAS_4_BITS, reason="vLLM's CPU kernels for 4 bits and FP8 KV caches need AVX-512")
SHORT = {"prompts": ["Bread rises in a warm kitchen because", "def median(values):"]}
FP8_CACHE = {"engine_arg": {"kv_cache_dtype": "fp8"}}
ATTENTION, MLP = "model.layers.2.self_attn", "model.layers.2.mlp"


@pytest.fixture
def planting(check, small, tmp_path_factory):
    """The fault is read from a file, so that one loaded engine serves the healthy run and the faulty one."""
    file = tmp_path_factory.getbasetemp() / "quantised-faults.json"

    def run(*faults, **options):
        file.write_text(json.dumps(faults))
        return check(small, **SHORT, engine_env=ENVIRONMENT | {"PLANTED_FILE": str(file)}, **options)

    return run


@pytest.mark.parametrize(
    ("format_", "wrong", "words"),
    [
        ("w8a8", fault("weight_scale", module=f"{MLP}.down_proj", by=1.02), "down_proj"),
        pytest.param("fp8", fault("layer_scale", module=f"{MLP}.down_proj", by=1.02), "down_proj", marks=slow),
        pytest.param("fp8", fault("shard_scale", module=f"{ATTENTION}.qkv_proj"), "v_proj", marks=slow),
    ],
    ids=["w8a8", "fp8", "a neighbour's scale"],
)
def test_a_format_passes_and_has_its_faults_located(planting, format_, wrong, words):
    cost = passes(planting(format=format_)).evidence.quantisation
    assert (cost.tokens, len(cost.losses)) == (512, 5)
    assert cost.intervals["kl"][0] < cost.kl < cost.intervals["kl"][1]
    result, block = planting(wrong, format=format_), wrong["module"].rpartition(".")[0]
    assert result.first_fault == block
    assert [found.where for found in result.errors if found.check == "weights"] == [f"{block}.{words}.weight"]


@pytest.mark.parametrize("format_", ["w8a8", pytest.param("fp8", marks=slow)])
def test_rounded_activations_hide_no_fault_between_two_projections(planting, format_):
    blocks = "model.layers.0.self_attn", "model.layers.3.mlp"
    wrong = fault("attention_scale", module=blocks[0], by=1.05), fault("activation", module=blocks[1], name="gelu")
    result = planting(*wrong, format=format_)
    assert tuple(found.where for found in result.errors if found.check == "layers") == blocks


@slow
@needs_avx512
@pytest.mark.parametrize("options", [*({"format": kind} for kind in IN_4_BITS), FP8_CACHE], ids=str)
def test_the_kernels_for_avx512_pass(check, small, options):
    passes(check(small, **SHORT, **options))


@slow
def test_a_zeroed_scale_is_named(check, small, tmp_path):
    copy = formats.derive("w8a8", find(str(small)), str).folder
    zeroed = rewrite(copy, tmp_path / "zeroed", lambda table: table[f"{MLP}.down_proj.weight_scale"].zero_())
    result = check(zeroed, reference=small, **SHORT)
    assert (result.verdict, result.first_fault) == ("diverged", MLP)
    assert f"{MLP}.down_proj.weight" in said(result, "conversion-tensor")


@slow
@pytest.mark.parametrize("is_listed", [True, False])
def test_an_unquantised_layer_must_be_in_the_ignore_list(check, small, tmp_path, is_listed):
    """vllm#40252."""
    original, module = find(str(small)), f"{ATTENTION}.o_proj"
    copy = formats.derive("w8a8", original, str)

    def leave_alone(table):
        table[f"{module}.weight"] = original.read(f"{module}.weight")
        del table[f"{module}.weight_scale"]

    settings = copy.quantisation | {"ignore": ["lm_head", module] if is_listed else ["lm_head"]}
    result = check(rewrite(copy.folder, tmp_path / "copy", leave_alone, {"quantization_config": settings}), **SHORT)
    if is_listed:
        passes(result)
    else:
        assert result.first_fault == ATTENTION
        assert f"{module} is not quantised" in said(result, "quantisation-mismatch", "error")


@slow
@pytest.mark.parametrize("recipe", ["smoothquant", "gptq", "awq"])
def test_what_llm_compressor_calibrated_passes_against_its_original(check, cli, small, tmp_path, recipe):
    copy, engine = calibrated(small, recipe), "vllm" if HAS_4_BITS or recipe == "smoothquant" else "transformers"
    assert said(passes(check(copy, reference=small, engine=engine, **SHORT)), "weights-moved", "info")
    damaged = rewrite(copy, tmp_path / "damaged", lambda table: table[f"{MLP}.down_proj.weight_scale"].mul_(1.5))
    ran = cli("inspect", damaged, "--base", small)
    assert (ran.code, f"{MLP} computes something else" in ran.text, "Errors: 1." in ran.text) == (1, True, True)


def from_the_library(model, folder, *groups, **options):
    return quantised.write(model, folder / "copy", *groups, **options)[0]


@slow
def test_a_fixed_scale_that_ruins_the_model_is_not_blamed_on_the_engine(check, small, tmp_path):
    group = quantised.group("W8A8", inputs={"dynamic": False, "strategy": "tensor"})
    result = check(from_the_library(small, tmp_path, group, input_scale=0.5), **SHORT)
    assert (result.checks["layers"], result.checks["weights"], result.first_fault) == ("passed", "passed", None)
    assert "no fault of the engine" in said(result, "rounding-ruins-model", "warning")


@slow
@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16"])
def test_fp4_is_audited_and_replayed_as_weights_alone(check, small, tmp_path, preset):
    passes(check(from_the_library(small, tmp_path, quantised.group(preset)), engine="transformers", **SHORT))


@slow
def test_the_engine_transformers_is_not_blamed_for_rounding_activations(check, small, tmp_path):
    passes(check(from_the_library(small, tmp_path, quantised.group("W8A8")), engine="transformers", **SHORT))


@slow
@pytest.mark.parametrize("format_", ["w8a8", "fp8"])
def test_a_kernel_is_judged_alike_under_a_name_that_no_release_has(check, small, format_):
    usual = check(small, format=format_, **SHORT)
    renamed = check(small, format=format_, **SHORT, **planted(fault("kernels_renamed")))
    assert ("Unheard" in said(renamed, "kernels"), passes(renamed).metrics) == (True, usual.metrics)
