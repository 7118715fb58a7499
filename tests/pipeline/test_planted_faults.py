"""Faults planted in the real engine fail, at the right module."""

import json

import pytest

from benchmarks.real.listing import FAULTS as REAL_FAULTS
from benchmarks.real.listing import switched_off, switched_on
from llm_parity.workloads.default_prompts import PASSAGE
from suites.findings import said
from suites.variants import SMOL
from tests.planted import ENVIRONMENT, fault, planted

pytestmark = pytest.mark.engine


def at(layer, block):
    return f"model.layers.{layer}.{block}"


FAULTS = {
    "down_proj by 1.02": (fault("weight_scale", module=at(17, "mlp.down_proj"), by=1.02), at(17, "mlp")),
    "down_proj by 1.10": (fault("weight_scale", module=at(17, "mlp.down_proj"), by=1.1), at(17, "mlp")),
    "attention scale": (fault("attention_scale", module=at(21, "self_attn"), by=1.1), at(21, "self_attn")),
    "query head zeroed": (fault("zero_query_head", module=at(9, "self_attn"), head=4), at(9, "self_attn")),
    "GELU for SiLU": (fault("activation", module=at(20, "mlp"), name="gelu"), at(20, "mlp")),
    "attention dropped": (fault("output_scale", module=at(12, "self_attn"), by=0), at(12, "self_attn")),
    "MLP dropped": (fault("output_scale", module=at(14, "mlp"), by=0), at(14, "mlp")),
    **{f"RoPE base {base}": (fault("rope_base", base=base), at(0, "self_attn")) for base in (10_000, 50_000, 90_000)},
    "decode only": (fault("rope_shift", module=at(6, "self_attn"), by=1, phase="decode"), at(6, "self_attn")),
}


@pytest.fixture(scope="module")
def faults_file(tmp_path_factory):
    return tmp_path_factory.mktemp("planted") / "faults.json"


@pytest.fixture
def check_with(check, faults_file):
    """The faults change in one loaded engine, which saves loading it for each."""

    def run(model, *faults, **options):
        faults_file.write_text(json.dumps(faults))
        return check(model, engine_env=ENVIRONMENT | {"PLANTED_FILE": str(faults_file)}, **options)

    return run


QUICK = {"prompts": [PASSAGE[:300]]}


@pytest.mark.parametrize(
    "workload", [QUICK, pytest.param({"max_tokens": 32}, marks=pytest.mark.slow)], ids=["quick", "defaults"]
)
@pytest.mark.parametrize("name", FAULTS)
def test_the_first_faulty_module_is_named(check_with, name, workload):
    planted_fault, module = FAULTS[name]
    result = check_with(SMOL, planted_fault, **workload)
    assert (result.verdict, result.first_fault) == ("diverged", module)
    assert "RoPE" in name or [block.name for block in result.evidence.blocks if block.faulty] == [module]
    assert name != "decode only" or "decode steps only" in said(result, "attention-error")


def test_the_same_engine_passes_once_the_faults_are_gone(check_with):
    assert check_with(SMOL, **QUICK).verdict == "pass"


@pytest.mark.parametrize(
    ("planted_fault", "module", "code"),
    [
        (fault("output_scale", module="model.embed_tokens", by=1.05), "model.embed_tokens", "embedding-error"),
        (fault("norm_epsilon", module=at(0, "input_layernorm"), epsilon=1e-2), at(0, "input_layernorm"), "norm-error"),
        (fault("residual_scale", module=at(1, "post_attention_layernorm"), by=1.05), "model.layers.1", "sum-error"),
        (fault("attention_never_called", module="model.layers.2"), at(2, "self_attn"), "block-skipped"),
        (fault("logits_scale", by=1.05), "lm_head", "head-error"),
        (
            fault("weights_swapped", module=at(1, "mlp.down_proj"), other=at(2, "mlp.down_proj")),
            at(1, "mlp"),
            "weight-swapped",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_replay_leaves_no_gap(check_with, small, planted_fault, module, code):
    result = check_with(small, planted_fault, **QUICK)
    assert result.first_fault == module
    assert said(result, code, "error")


def test_nan_is_located_and_not_blamed_on_the_next_case(check_with, small):
    result = check_with(small, fault("not_finite", module=at(2, "mlp")), **QUICK)
    assert result.first_fault == at(2, "mlp")
    assert said(result, "not-finite", "error")
    assert check_with(small, **QUICK).verdict == "pass"


def test_a_fault_before_the_softmax_is_told_from_one_after_it(check_with, small):
    before = fault("weight_scale", module=at(1, "self_attn.qkv_proj"), by=1.05)
    after = fault("attention_scale", module=at(2, "self_attn"), by=1.2)
    said_of = {f.where: f.message for f in check_with(small, before, after, **QUICK).errors if f.check == "layers"}
    assert {name: "its queries" in text for name, text in said_of.items()} == {
        at(1, "self_attn"): True,
        at(2, "self_attn"): False,
    }


@pytest.mark.slow
def test_sampling_at_another_temperature_is_caught(check_with, small):
    options = {"scenario": "sampled", "dtype": "float32", "max_tokens": 32}
    assert check_with(small, **options).verdict == "pass"
    assert said(check_with(small, fault("sampler_temperature", by=1.25), **options), "sampling-distribution")


@pytest.mark.slow
def test_a_sampled_request_with_its_greedy_neighbours_settings_is_caught(check, small):
    (real,) = (one for one in REAL_FAULTS if one.name == "sampling-settings-misaligned")
    assert check(small, max_tokens=32, **switched_off(real), **real.hint).verdict == "pass"
    assert said(check(small, max_tokens=32, **switched_on(real), **real.hint), "token-outside-nucleus")


def test_an_engine_with_no_weights_is_gibberish_and_says_why(check, small):
    result = check(small, **planted(load_format="dummy"), **QUICK)
    assert (result.verdict, "weights were not loaded" in said(result, "weights-not-loaded")) == ("gibberish", True)
    assert result.evidence.parting.engine != result.evidence.parting.reference


@pytest.mark.parametrize(
    ("planted_fault", "verdict", "words"),
    [
        (fault("load_error"), "load-failed", "KeyError: 'planted.weight'"),
        (fault("raises", text="a kernel failed"), "crashed", "a kernel failed"),
        (fault("killed"), "crashed", "SIGKILL"),
    ],
    ids=["fails to load", "raises", "is killed"],
)
def test_an_engine_that_fails_gets_its_verdict_and_its_own_error(check, small, planted_fault, verdict, words):
    result = check(small, **planted(planted_fault), **QUICK)
    assert (result.verdict, words in said(result, verdict), result.checks["logits"]) == (verdict, True, "not-run")
    assert result.engine.device in ("cpu", "cuda")


def test_a_mistyped_engine_argument_is_no_fault_of_the_engine(check, small):
    result = check(small, engine_arg={"load_fromat": "dummy"})
    assert (result.verdict, "Did you mean load_format" in said(result, "inconclusive")) == ("inconclusive", True)
