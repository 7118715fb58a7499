"""Releases of vLLM other than the installed one, each in its rig. docs/engines.md lists those that have run."""

import json

import pytest

from llm_parity.engines.vllm.environments import DEFAULT_VERSIONS
from suites.architectures.seeded import seeded
from suites.findings import said
from suites.variants import VISION, edit_json, with_files
from tests.pipeline.test_healthy import passes
from tests.planted import ENVIRONMENT, fault
from tests.rigs import python_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
NEWEST, OLD = DEFAULT_VERSIONS["vllm"], ["0.11.2", "0.19.1"]
OTHER_FORMATS = ["lora", "bnb-nf4", "fp8", "w8a8"]
NORM = "model.layers.0.input_layernorm"
SHORT = {"prompts": ["Bread rises in a warm kitchen because", "def median(values):"]}
ATTENTION, MLP = "model.layers.2.self_attn", "model.layers.2.mlp"


@pytest.fixture
def on_newest(check, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "newest-faults.json"

    def run(model, *faults, **options):
        file.write_text(json.dumps(faults))
        engine = {"engine_python": python_of(NEWEST), "engine_env": ENVIRONMENT | {"PLANTED_FILE": str(file)}}
        result = check(model, **engine, **SHORT, require="all", **options)
        assert result.engine.version.startswith(NEWEST)
        return result

    return run


@pytest.mark.parametrize("format_", ["as-is", *OTHER_FORMATS])
def test_the_newest_release_passes_every_check(on_newest, small, format_):
    passes(on_newest(small, format=format_))


@pytest.mark.parametrize(
    ("wrong", "module"),
    [
        (fault("weight_scale", module=f"{MLP}.down_proj", by=1.02), MLP),
        (fault("output_scale", module=MLP, by=1.03, slot=0), MLP),
        (fault("activation", module=MLP, name="gelu"), MLP),
        (fault("attention_scale", module=ATTENTION, by=1.1), ATTENTION),
        (fault("zero_query_head", module=ATTENTION, head=4), ATTENTION),
        (fault("mask", module=ATTENTION, window=4), ATTENTION),
        (fault("cache_write_lost", module=ATTENTION, phase="decode"), ATTENTION),
        (fault("rope_shift", module=ATTENTION, by=1, phase="decode"), ATTENTION),
        (fault("rope_base", base=10_000), "model.layers.0.self_attn"),
        (fault("attention_never_called", module="model.layers.2"), ATTENTION),
        (fault("norm_epsilon", module=NORM, epsilon=1e-2), NORM),
        (fault("logits_scale", by=1.05), "lm_head"),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_a_bug_is_located_in_the_llama_of_its_transformers_backend(on_newest, small, wrong, module):
    result = on_newest(small, wrong)
    assert (result.verdict != "pass", result.first_fault) == (True, module)


def test_its_experts_pass_and_have_a_bug_located(on_newest):
    passes(on_newest(seeded("qwen3_moe")))
    result = on_newest(seeded("qwen3_moe"), fault("expert_scale", module=MLP, expert=1, by=1.1))
    assert result.first_fault == MLP


def test_a_model_that_is_given_embeddings_passes_with_its_tower_loaded(on_newest):
    passes(on_newest(VISION, engine_arg={"language_model_only": False}))


@pytest.mark.parametrize("format_", ["as-is", "lora"])
@pytest.mark.parametrize("version", OLD)
def test_an_old_release_passes_every_check_in_bounded_memory(check, small, version, format_):
    result = passes(check(small, format=format_, engine_python=python_of(version), engine_env={}, **SHORT))
    assert (result.engine.version, result.engine.settings["VLLM_CPU_KVCACHE_SPACE"]) == (version, "1")


def test_its_experts_pass_too(check, tmp_path):
    """Those of 0.11.2 need Intel's extension for torch."""
    model = with_files(seeded("mixtral"), tmp_path / "model")
    # transformers 4 reads neither the tokenizer's class nor RoPE's base as 5 saves them.
    edit_json(model / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    config = json.loads((model / "config.json").read_text())
    edit_json(model / "config.json", rope_theta=config["rope_parameters"]["rope_theta"])
    result = check(model, engine_python=python_of(OLD[1]), engine_env={}, **SHORT)
    assert (result.verdict, result.checks["layers"]) == ("pass", "passed"), result.findings


def test_a_feature_that_an_old_release_lacks_is_unsupported(check, small):
    result = check(small, format="lora", scenario="adapter-reload", engine_python=python_of(OLD[0]), engine_env={})
    assert "in place" in said(result, "unsupported")


@pytest.mark.parametrize(("rig", "version"), [(OLD[1], "4.57"), (NEWEST, "5.")])
def test_the_transformers_of_each_is_an_engine_too(check, small, rig, version):
    result = passes(check(small, engine="transformers", engine_python=python_of(rig), **SHORT))
    assert result.engine.version.startswith(version)
