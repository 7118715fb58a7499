"""The default scenario finds bugs with no hint from its user, and says what it covered."""

import json
import re

import pytest
import torch

import llm_parity
from benchmarks.real.listing import FAULTS, switched_off, switched_on
from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from suites.architectures.seeded import seeded
from suites.variants import INSTRUCT, edit_json, rewrite, shallow, with_files
from tests.planted import ENVIRONMENT, fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
FIRST_ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def default(check):
    return lambda model, **options: check(model, scenario=None, **options)


def message(result, code):
    return next(finding.message for finding in result.findings if finding.code == code)


def test_a_healthy_engine_passes_and_the_reach_is_said(default, small):
    result = default(small)
    assert (result.scenario, result.verdict, result.coverage.level) == ("standard", "pass", "blocks"), result.findings
    assert {"batches", "late arrivals", "sampling", "the prefix cache", "chunked prefill"} <= {*result.coverage.paths}
    assert result.coverage.longest_sequence == result.workload.longest
    assert "Preemption. Use --scenario pressure." in result.coverage.not_covered
    assert result.engine.settings["max_model_len"] == 8192
    assert "--scenario" not in result.command


@slow
def test_plain_says_that_it_left_the_window_out(check, with_window):
    result = check(with_window, engine_arg={"hf_overrides": {"sliding_window": None}})
    assert result.verdict == "pass"
    assert "Sequences longer than sliding_window, which is 4,096 tokens. Use --scenario long." in (
        result.coverage.not_covered
    )
    assert "--scenario plain" in result.command


@pytest.fixture(scope="module")
def with_window(small, tmp_path_factory):
    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4096}
    return rewrite(small, tmp_path_factory.mktemp("window"), config=config | {"max_position_embeddings": 32768})


@slow
def test_a_window_that_is_ignored_is_found_and_named(default, with_window):
    healthy = default(with_window)
    assert healthy.verdict == "pass", healthy.findings
    assert healthy.coverage.longest_sequence > 4096 + 256
    result = default(with_window, engine_arg={"hf_overrides": {"sliding_window": None}})
    assert (result.verdict, result.first_fault) == ("diverged", FIRST_ATTENTION)
    assert result.cause.message.startswith("The engine ignores `sliding_window`")
    assert "part 'long'" in message(result, "workload-part")


@slow
def test_a_window_that_is_too_small_is_named_with_its_size(default, with_window):
    result = default(with_window, engine_arg={"hf_overrides": {"sliding_window": 128}})
    assert "acts on `sliding_window` 128, where the config has 4,096" in result.cause.message


@slow
def test_positions_that_stop_short_of_the_context_are_found(default, small):
    result = default(small, **planted(fault("rope_last_position", last=2047)))
    assert (result.verdict, result.first_fault, result.cause.code) == ("diverged", FIRST_ATTENTION, "rotary-error")
    assert result.coverage.longest_sequence < 2047


@slow
def test_longrope_is_no_pass_at_the_models_own_context(default, small, tmp_path):
    def fuse(table):
        for layer in (f"model.layers.{number}." for number in range(4)):
            for fused, parts in {"self_attn.qkv": ("q", "k", "v"), "mlp.gate_up": ("gate", "up")}.items():
                block = layer + fused.partition(".")[0]
                pieces = [table.pop(f"{block}.{part}_proj.weight") for part in parts]
                table[f"{layer}{fused}_proj.weight"] = torch.cat(pieces)

    factors = {"short_factor": [1.0] * 32, "long_factor": [1.0 + 60 * (at / 31) ** 2 for at in range(32)]}
    config = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": 0}
    config |= {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    model = rewrite(small, tmp_path / "phi3", fuse, config | {"rope_scaling": {"type": "longrope", **factors}})
    result = default(model)
    assert result.verdict == "diverged"
    assert "uses `long_factor` at every position" in result.cause.message
    assert default(model, engine_arg={"max_model_len": 4096}).verdict == "pass"


@slow
def test_a_lookup_that_is_wrong_for_the_last_ids_is_found(default, small):
    result = default(small, **planted(fault("lookup_zeros", module="model.embed_tokens", from_id=49152 - 256)))
    assert (result.verdict, result.first_fault) == ("diverged", "model.embed_tokens")
    assert "part 'vocabulary'" in message(result, "workload-part")


@slow
def test_a_template_that_drops_the_system_turn_is_found(default, tmp_path):
    model, other = shallow(INSTRUCT), tmp_path / "other"
    healthy = default(model)
    assert (healthy.verdict, "chats" in healthy.coverage.paths) == ("pass", True)
    settings = with_files(model, other) / "tokenizer_config.json"
    dropping = "{% set messages = messages | rejectattr('role', 'equalto', 'system') | list %}"
    edit_json(settings, chat_template=dropping + json.loads(settings.read_text())["chat_template"])
    result = default(model, engine_arg={"tokenizer": str(other)})
    assert (result.verdict, result.cause.code) == ("diverged", "chat-template")


@pytest.mark.parametrize("base", [30_000, pytest.param(10_000, marks=slow)])
def test_a_wrong_base_of_rope_is_named_with_its_value(check, small, base):
    result = check(small, **planted(fault("rope_base", base=base)))
    assert result.cause.message.startswith(f"The engine acts on `rope_theta` {base:,}, where the config has 100,000.")


@slow
@pytest.mark.parametrize(("layers", "is_named"), [(range(4), True), ([0], False)], ids=["every layer", "one layer"])
def test_a_mask_that_is_off_by_one_is_named_only_if_that_explains_every_layer(check, small, layers, is_named):
    faults = [fault("mask", module=f"model.layers.{layer}.self_attn", ahead=1) for layer in layers]
    result = check(small, **planted(*faults))
    assert (result.first_fault, result.cause.code == "mask-shifted") == (FIRST_ATTENTION, is_named)


@slow
def test_a_fault_that_no_setting_explains_names_none(check, small):
    faults = [fault("attention_scale", module=f"model.layers.{layer}.self_attn", by=1.1) for layer in range(4)]
    result = check(small, **planted(*faults))
    assert (result.verdict, result.cause.code) == ("diverged", "attention-error")
    assert "config-misread" not in {finding.code for finding in result.findings}


@slow
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("exact-gelu", 'acts on `hidden_act` "gelu"'),
        ("lone-chunk-loses-state", "from no recurrent state"),
        ("rslora-ignored", "ignores the adapter's `use_rslora`"),
    ],
)
def test_reported_bugs_are_named_with_no_hint(default, name, said):
    real = next(real for real in FAULTS if real.name == name)
    healthy = default(real.model(), **switched_off(real))
    assert healthy.verdict == "pass", healthy.findings
    result = default(real.model(), **switched_on(real))
    assert (result.verdict, said in result.cause.message) == ("diverged", True), result.cause


@slow
def test_a_soft_cap_that_rounding_undoes_is_not_covered_and_float32_names_it(default):
    """The scores of this model are so small that transformers loses most of the cap in bfloat16."""
    real, key = next(real for real in FAULTS if real.name == "no-attention-soft-cap"), "`attn_logit_softcapping`"
    healthy = default(real.model(), **switched_off(real))
    assert healthy.verdict == "pass" and key not in " ".join(healthy.coverage.not_covered)
    rounded = default(real.model(), **switched_on(real))
    assert key in (" ".join(rounded.coverage.not_covered) if rounded.verdict == "pass" else rounded.cause.message)
    exact = default(real.model(), dtype="float32", **switched_on(real))
    assert exact.verdict == "diverged" and f"ignores {key}" in exact.cause.message


@slow
def test_a_fault_in_a_few_rows_of_a_long_prompt_is_found(check, with_window):
    late = fault("output_noise", module="model.layers.2.mlp", by=0.02, from_position=4300, phase="prefill")
    result = check(with_window, scenario="long", **planted(late))
    assert (result.verdict, result.first_fault) == ("diverged", "model.layers.2.mlp")


@slow
def test_bisect_goes_on_from_the_part_that_failed(cli, small, tmp_path):
    real = next(real for real in FAULTS if real.name == "prefix-hash-without-adapter")
    report = llm_parity.check(small, max_tokens=4, out=tmp_path / "run", **switched_on(real))
    assert "part 'shared prefix'" in message(report.cases[0], "workload-part")
    ran = cli("bisect", tmp_path / "run")
    assert "[trial 2] workload: only the part 'shared prefix': hit" in ran.text
    (stored,) = (tmp_path / "run").rglob("bisect.json")
    found = json.loads(stored.read_text())
    assert (len(found["requests"]), "prefix-cache" in found["needs"]) == (2, True)


@slow
def test_several_adapters_get_a_case_each_and_share_a_batch(small):
    adapters = [formats.seeded_adapter(find(str(small)), seed, print).source for seed in (0, 1)]
    cases = llm_parity.check(small, adapter=adapters, max_tokens=4).cases
    assert [len(case.case.adapters) for case in cases] == [1, 1, 2]
    assert [case.verdict for case in cases[:2]] == ["pass", "pass"]
    assert "several adapters in a batch" in cases[2].coverage.paths


@slow
@pytest.mark.parametrize("engine", ["transformers", "llama.cpp"])
def test_it_takes_only_what_another_engine_can_do(default, small, engine):
    result = default(small, engine=engine)
    assert result.verdict == "pass", result.findings
    assert "chunks" not in {request.part for request in result.workload.requests}


@slow
def test_a_bias_that_is_not_added_is_named(check):
    model, options = seeded("qwen2"), {"engine": "transformers"}
    assert check(model, **options).verdict == "pass"
    options |= {"engine_arg": {"patch": "planted_patches:without_value_bias"}, "engine_env": ENVIRONMENT}
    assert f"The engine does not add {FIRST_ATTENTION}.v_proj.bias." in message(check(model, **options), "bias-dropped")


@slow
def test_an_epsilon_that_is_far_too_large_is_named(check, small):
    result = check(small, engine_arg={"hf_overrides": {"rms_norm_eps": 0.1}})
    assert re.search(r"acts on `rms_norm_eps` (about )?0\.1(00\d)?,", result.cause.message)
