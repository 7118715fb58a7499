"""The scenarios of an engine in real use. Each passes on a healthy vLLM, and catches a fault that `plain` misses."""

import re

import pytest

from llm_parity.system import hardware
from suites.findings import said
from suites.variants import INSTRUCT, SMOL, shallow
from tests.pipeline.test_healthy import passes
from tests.planted import fault, planted

pytestmark = [pytest.mark.engine, pytest.mark.slow]
SHORT = {"prompts": ["Bread rises in a warm kitchen because", "def median(values):"]}
MENDS = fault("mends_draft_temperature"), fault("mends_tied_head")
DOWN = "model.layers.2.mlp.down_proj.weight"


def counts_in(result):
    return [int(number) for number in re.findall(r"\d+", said(result, "path-taken"))]


@pytest.fixture
def only_in(check, small):
    def run(scenario, wrong):
        passes(check(small, **SHORT, **planted(wrong)))
        result = check(small, scenario=scenario, **SHORT, **planted(wrong, *MENDS))
        assert result.verdict in ("diverged", "gibberish"), result.findings
        return result

    return run


def test_drafts_are_accepted_and_rejected_and_every_block_is_still_replayed(check):
    result = passes(check(SMOL, scenario="speculative", max_tokens=24, **planted(*MENDS)))
    assert min(counts_in(result)) > 10
    assert (result.coverage.level, "sampling_sigmas" in result.metrics) == ("blocks", True)


def test_a_verifier_that_accepts_every_draft(only_in):
    assert only_in("speculative", fault("accepts_every_draft")).checks["tokens"] == "failed"


def test_an_engine_that_drafts_nothing_is_no_pass(check, small):
    result = check(small, scenario="speculative", **SHORT, engine_arg={"speculative_config": None})
    assert (result.verdict, result.checks["scenario"]) == ("inconclusive", "not-run")


@pytest.mark.parametrize("arguments", [{}, {"enable_prefix_caching": False}, {"block_size": 32}], ids=str)
def test_requests_join_are_aborted_and_are_preempted(check, small, arguments):
    assert min(counts_in(passes(check(small, scenario="pressure", **planted(**arguments))))) > 0


def test_a_wrong_resume_after_preemption(only_in):
    result = only_in("pressure", fault("resumes_without_recomputing"))
    assert "preempted" in said(result, "fault-path")


@pytest.mark.parametrize("has_template", [True, False])
def test_later_turns_get_the_engines_own_reply_from_the_cache(check, small, has_template):
    result = passes(check(shallow(INSTRUCT) if has_template else small, scenario="multi-turn"))
    first, _, _, _, second_cached, _ = counts_in(result)[1:]
    assert second_cached > first


def test_a_reply_that_is_cached_wrongly(only_in):
    result = only_in("multi-turn", fault("caches_replies_wrongly"))
    assert result.first_fault == "model.layers.1.self_attn"


def test_a_model_with_a_head_of_its_own_reloads_on_vllm_as_it_is(check):
    passes(check("EleutherAI/pythia-70m", scenario="weight-reload", **SHORT))


@pytest.mark.skipif(bool(hardware.gpus()), reason="it is a fault of vLLM on a CPU")
def test_a_tied_head_keeps_its_packed_copy(check, small):
    # With AVX2 alone, vLLM packs no 16-bit weights, and so keeps no copy of them.
    errors = check(small, scenario="weight-reload", dtype="float32", **SHORT).errors
    assert [(found.code, found.where) for found in errors if found.is_cause] == [
        ("stale-packed-copy", "lm_head.weight")
    ]


def test_a_reload_changes_every_tensor(check, small):
    changed, probed = counts_in(passes(check(small, scenario="weight-reload", **planted(*MENDS))))
    assert changed == probed > 30


@pytest.mark.parametrize(
    ("wrong", "code", "where"),
    [
        (fault("reload_skips", tensor=DOWN), "stale-weights", DOWN),
        (fault("reset_keeps_prefixes"), "stale-prefix-cache", None),
    ],
    ids=["weights", "prefix cache"],
)
def test_what_is_stale_after_a_reload_is_told_apart(only_in, wrong, code, where):
    errors = only_in("weight-reload", wrong).errors
    assert [(found.code, found.where) for found in errors if found.is_cause] == [(code, where)]
