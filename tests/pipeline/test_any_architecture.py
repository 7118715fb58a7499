"""Experts, latent attention, recurrent layers, towers and code of a model's own, on the real engine."""

import pytest

from suites.architectures.obstacles import LATENT_EPSILON, NO_ROTARY_KERNEL
from suites.architectures.seeded import seeded
from suites.findings import said
from suites.variants import VISION
from tests.own_code import with_own_code
from tests.pipeline.test_healthy import passes
from tests.planted import fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
SHORT = {"prompts": ["Bread rises in a warm kitchen because", "def median(values):"]}
MIXER, EXPERTS = "model.layers.1.linear_attn", "model.layers.2.mlp"


@slow
def test_rows_of_a_recurrent_block_that_magnify_rounding_raise_no_alarm(check):
    assert passes(check(seeded("qwen3_next"))).metrics["row_score"] < 8


@pytest.mark.parametrize(
    ("wrong", "code", "words"),
    [
        (fault("router_wrong", module=EXPERTS), "router-error", "other experts"),
        (fault("experts_swapped", module=EXPERTS), "weight-swapped", f"{EXPERTS}.experts.1"),
        (fault("state_leaks", module=MIXER), "mixer-error", "noise floor"),
        pytest.param(fault("shared_expert_dropped", module=EXPERTS), "mlp-error", "noise floor", marks=slow),
        pytest.param(fault("output_scale", module=MIXER, by=1.02), "mixer-error", "too large", marks=slow),
    ],
    ids=["router", "swapped experts", "state", "shared expert", "scale"],
)
def test_a_fault_in_a_hybrid_with_experts_is_named_first(check, wrong, code, words):
    result = check(seeded("qwen3_next"), **SHORT, **planted(wrong))
    assert result.verdict == "diverged"
    assert result.first_fault.startswith(wrong["module"])
    assert words in said(result, code, "error")


@slow
@pytest.mark.parametrize(("name", "layer"), [("deepseek_v3", 0), ("lfm2", 1)])
def test_the_cpus_rotary_kernel_is_blamed_and_nothing_else(check, name, layer):
    result = check(seeded(name), **SHORT)
    assert (result.verdict, result.first_fault) == ("diverged", f"model.layers.{layer}.self_attn")
    assert "rotation of queries and keys" in said(result, "rotary-error")
    passes(check(seeded(name), **SHORT, **NO_ROTARY_KERNEL))


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "bloom"])
def test_vllms_transformers_backend_or_a_block_that_adds_its_own_residual(check, name):
    arguments = {"model_impl": "transformers"} if name == "qwen3_moe" else {}
    block = "model.layers.2.self_attn" if name == "qwen3_moe" else "transformer.h.2.mlp"
    passes(check(seeded(name), **SHORT, **planted(**arguments)))
    result = check(seeded(name), **SHORT, **planted(fault("output_scale", module=block, by=1.02), **arguments))
    assert result.first_fault == block


@slow
def test_the_epsilon_of_latent_norms_shows_in_float32_and_only_where_the_two_sides_differ(check):
    result = check(seeded("minicpm3"), dtype="float32", **SHORT)
    assert (result.verdict, result.first_fault) == ("diverged", "model.layers.0.self_attn")
    passes(check(seeded("minicpm3", **LATENT_EPSILON), dtype="float32", **SHORT))


@slow
def test_a_class_with_no_packed_modules_is_probed_in_the_oldest_release(check):
    assert passes(check(seeded("bloom"), engine="vllm==0.27.1", **SHORT)).coverage.level == "blocks"


@slow
def test_an_adapters_own_weights_are_audited(check):
    module = "model.layers.1.mlp.down_proj"
    wrong = fault("adapter_weight_scale", module=module, by=1.1)
    result = check(seeded("exaone4"), format="lora", **SHORT, **planted(wrong))
    assert [found.where for found in result.errors if found.check == "weights"] == [f"{module}.lora"]


@slow
def test_blocks_that_end_elsewhere_in_the_engine_are_judged_with_their_layer(check):
    result = passes(check(seeded("axk1"), **SHORT, **NO_ROTARY_KERNEL))
    assert (result.coverage.level, "mlp" in said(result, "blocks-unpaired")) == ("layers", True)
    wrong = fault("output_scale", module="model.layers.2.post_mlp_layernorm", by=1.05)
    result = check(seeded("axk1"), **SHORT, **planted(wrong, **NO_ROTARY_KERNEL["engine_arg"]))
    assert (result.first_fault, "what the layer adds" in said(result, "layer-error")) == ("model.layers.2", True)


@slow
def test_a_model_with_its_own_code(check, tmp_path):
    model, block = with_own_code(tmp_path / "own"), "model.layers.1.mlp"
    assert passes(check(model, trust_remote_code=True)).coverage.level == "blocks"
    result = check(model, trust_remote_code=True, **planted(fault("output_scale", module=block, by=1.02)))
    assert result.first_fault == block


@slow
@pytest.mark.parametrize("format_", ["sharded", "bin", "bnb-nf4", "bnb-inflight", "lora"])
@pytest.mark.parametrize("name", ["olmo2", "exaone4", "mistral3"])
def test_derived_formats(check, name, format_):
    passes(check(seeded(name), format=format_, **SHORT))


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_text"])
def test_over_two_ranks(check, name):
    passes(check(seeded(name), **SHORT, **planted(tensor_parallel_size=2)))


@slow
def test_a_trained_multimodal_model_gets_every_check_on_text_and_says_that_its_tower_got_none(check):
    result = passes(check(VISION, require="all"))
    assert result.coverage.level == "blocks"
    assert "vision_model" in said(result, "tower-not-checked")
