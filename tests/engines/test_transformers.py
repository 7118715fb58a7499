"""transformers' own `generate` as the engine. The probes that find vLLM's faults find those of a patch."""

import pytest

import llm_parity
from suites.architectures.seeded import seeded
from suites.findings import said
from suites.variants import shallow
from tests.own_code import with_own_code
from tests.pipeline.test_healthy import passes
from tests.planted import ENVIRONMENT

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
SHORT = ["Bread rises in a warm kitchen because", "def median(values):"]


@pytest.fixture
def generate(check, small):
    def run(model=small, **options):
        return check(model, **{"engine": "transformers", "engine_env": ENVIRONMENT, "prompts": SHORT} | options)

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        {"patch": "planted_patches:fused_activation"},
        {"attn_implementation": "eager", "cache_implementation": "static"},
        pytest.param({"prefill_chunk_size": 4}, marks=slow),
    ],
    ids=str,
)
def test_other_kernels_and_caches_pass(generate, arguments):
    assert passes(generate(engine_arg=arguments)).coverage.level == "blocks"


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=slow)])
def test_the_noise_floor_has_the_scores_that_eager_attention_rounds(generate, dtype):
    """SmolLM2's layers 7 and 8 have large scores. Against a fused kernel's floor, they are past the limit."""
    model, eager = shallow(layers=tuple(range(9))), {"attn_implementation": "eager"}
    assert passes(generate(model, dtype=dtype, engine_arg=eager)).metrics["block_score"] < 1.5


@pytest.mark.parametrize(
    ("patch", "block", "code", "words"),
    [
        ("wrong_activation", "model.layers.2.mlp", "mlp-error", "noise floor"),
        ("backward_rotation", "model.layers.0.self_attn", "attention-error", "rotation of queries and keys"),
    ],
)
def test_a_wrong_patch_is_located(generate, patch, block, code, words):
    result = generate(engine_arg={"patch": f"planted_patches:{patch}"})
    assert (result.first_fault, words in said(result, code)) == (block, True)


def test_an_unknown_argument_is_refused_with_the_nearest(tiny_model):
    with pytest.raises(llm_parity.InputError, match="attn_implementation"):
        llm_parity.check(tiny_model, engine="transformers", engine_arg={"attn_implementaton": "eager"})


@slow
@pytest.mark.parametrize("name", ["bloom", "deepseek_v3", "gemma3", "jamba", "llama4_text", "qwen3_next"])
def test_architectures(generate, name):
    assert passes(generate(seeded(name))).coverage.level == "blocks"


@slow
@pytest.mark.parametrize("format_", ["bin", "bnb-nf4", "bnb-int8", "bnb-inflight", "lora"])
def test_formats(generate, format_):
    passes(generate(format=format_))


@slow
@pytest.mark.parametrize("scenario", ["long", "stop", "sampled"])
def test_scenarios(generate, scenario):
    passes(generate(scenario=scenario, prompts=None))


@slow
def test_a_model_with_its_own_code(generate, tmp_path):
    assert passes(generate(with_own_code(tmp_path / "own"), trust_remote_code=True)).coverage.level == "blocks"


@slow
def test_whether_kernels_from_the_hub_are_used_is_recorded(generate):
    assert generate().engine.settings["use_kernels"] is False
