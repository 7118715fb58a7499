"""A healthy engine passes, with every check run."""

import json

import pytest

from llm_parity.checkpoints.formats import FORMATS, GROUPS
from suites.findings import said
from suites.layouts import LAYOUTS, in_layout
from suites.variants import GPT2, INSTRUCT, SMOL, shallow
from tests.planted import fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
VLLM_FORMATS = [name for name, kind in FORMATS.items() if not kind.gguf and name not in GROUPS["quantised"]]


def passes(result):
    assert (result.verdict, set(result.checks.values())) == ("pass", {"passed"}), result.findings
    return result


@pytest.mark.parametrize("name", [name for name in VLLM_FORMATS if name not in ("as-is", "safetensors")])
def test_each_format(check, small, name):
    result = passes(check(small, format=name))
    assert (result.evidence.quantisation is not None) == FORMATS[name].quantises


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_dtype(check, small, dtype):
    passes(check(small, dtype=dtype))


@slow
def test_rows_that_attend_to_the_same_keys_raise_no_alarm(check):
    """Their rounding errors agree, and would look like a change of scale if attention were replayed in one step."""
    passes(check(SMOL, prompts=["0 0 0 0 0 0 0 0"], max_tokens=4))


@pytest.mark.parametrize("scenario", ["long", "stop", "batch", "prefix-cache", "chunked-prefill"])
def test_each_scenario_shows_that_it_took_its_path(check, small, scenario):
    assert said(passes(check(small, scenario=scenario)), "path-taken").startswith(scenario)


def test_a_scenario_that_could_not_take_its_path_is_no_pass(check, small):
    result = check(small, scenario="prefix-cache", engine_arg={"enable_prefix_caching": False})
    assert (result.verdict, result.checks["scenario"]) == ("inconclusive", "not-run")


@slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_passes_and_has_its_faults_located(check, name):
    passes(check(in_layout(name)))
    module = "model.layers.2.block_sparse_moe" if name == "mixtral" else "model.layers.2.mlp"
    result = check(in_layout(name), **planted(fault("output_scale", module=module, by=1.05)))
    assert result.first_fault == "model.layers.2.mlp"


@slow
def test_gpt2(check):
    passes(check(shallow(GPT2, (0, 1, 2, 11))))


@slow
@pytest.mark.parametrize(
    ("model", "options"), [(SMOL, {"format": name}) for name in VLLM_FORMATS] + [(INSTRUCT, {}), (GPT2, {})], ids=str
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_whole_trained_models(check, model, options, dtype):
    result = check(model, dtype=dtype, **options)
    if dtype == "float32" and options.get("format") in ("bnb-nf4", "bnb-inflight"):
        # vllm-bnb-plugin 0.0.3 sizes the packed weight by the model's dtype, and so makes it half as large as it is.
        assert "loaded_weight.shape" in said(result, "load-failed")
    else:
        passes(result)


@slow
def test_a_compiled_case_has_its_layers_and_speaks_for_the_eager_one(cli, small, tmp_path):
    ran = cli("check", small, "--scenario", "plain,compiled", "--require", "all", "--max-tokens", 8, "--out", tmp_path)
    eager, compiled = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert (ran.code, eager["eager_only"], compiled["checks"]["logits"], compiled["checks"]["layers"]) == (
        0,
        False,
        "passed",
        "passed",
    )


@slow
def test_tensor_parallelism_passes_and_a_fault_on_one_rank_is_located(check, small):
    passes(check(small, **planted(tensor_parallel_size=3)))
    wrong_activation = fault("activation", module="model.layers.1.mlp", name="gelu", rank=1)
    wrong_weight = fault("weight_scale", module="model.layers.2.mlp.down_proj", by=1.1, rank=2)
    result = check(small, **planted(wrong_activation, wrong_weight, tensor_parallel_size=3))
    assert result.first_fault == "model.layers.1.mlp"
    assert "activation on rank 1" in said(result, "fault-part")
    assert "rank 2 holds 1.1 times" in said(result, "weight-altered")
