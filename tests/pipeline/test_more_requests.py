"""More requests never hide a bug in one of them, or in one place of the batch."""

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import llm_parity
from llm_parity.checks.limits import GROUPS_AS_ALONE
from llm_parity.pipeline.record import coverage_plan
from llm_parity.workloads.default_prompts import PASSAGE
from suites.findings import said
from tests.captures import Copy
from tests.planted import fault, planted

TAPS = ["model.layers.1.mlp:output", "model.layers.0.self_attn:output", "model.layers.1.self_attn:values", "logits"]
STORED = range(3)


def judged(folder, tap, by, faulty, healthy, place=0):
    copy = Copy(folder)
    place = min(place, len(healthy))
    copy.with_requests([*healthy[:place], faulty, *healthy[place:]])
    copy.scale_rows(tap, place, by)
    return copy.judged()


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])
@given(
    tap=st.sampled_from(TAPS),
    by=st.floats(0.95, 1.05),
    faulty=st.sampled_from(STORED),
    healthy=st.lists(st.sampled_from(STORED), min_size=1, max_size=GROUPS_AS_ALONE - 1),
    place=st.integers(0, GROUPS_AS_ALONE),
)
@example(tap=TAPS[0], by=1.015, faulty=0, healthy=[1, 2] * 31, place=20)
def test_healthy_requests_never_turn_a_failure_into_a_pass(tmp_path_factory, tap, by, faulty, healthy, place):
    alone = judged(tmp_path_factory.mktemp("alone"), tap, by, faulty, [])
    among_others = judged(tmp_path_factory.mktemp("among"), tap, by, faulty, healthy, place)
    assert (alone.checks["layers"], among_others.checks["layers"]).count("not-run") == 0
    assert among_others.verdict == "diverged" or alone.verdict != "diverged"
    assert alone.verdict == "diverged" or abs(by - 1) < 0.04


@pytest.mark.parametrize(("by", "verdict"), [(1.0, "pass"), (1.03, "diverged")])
def test_one_request_among_hundreds(tmp_path, by, verdict):
    result = judged(tmp_path, TAPS[0], by, 0, [*STORED] * 100, place=7)
    assert result.verdict == verdict
    assert {request for symptom in result.symptoms for request in symptom.requests} == ({7} if by > 1 else set())


def many_prompts(count):
    words = PASSAGE.split()
    return [" ".join(words[3 * number : 3 * number + 12]) for number in range(count)]


@pytest.mark.engine
def test_a_bug_in_the_first_request_of_each_step_shows_among_32(check, small):
    wrong = [fault("output_scale", module=f"model.layers.{layer}.mlp", by=1.03, slot=0) for layer in range(4)]
    result = check(small, prompts=many_prompts(32), **planted(*wrong))
    assert (result.verdict, result.first_fault) == ("diverged", "model.layers.0.mlp")
    assert "too large" in said(result, "mlp-error")


@pytest.mark.engine
@pytest.mark.slow
def test_a_bug_in_every_layer_is_no_design(check, small):
    wrong = [fault("output_scale", module=f"model.layers.{layer}.mlp", by=0.985) for layer in range(4)]
    assert "too small" in said(check(small, **planted(*wrong)), "mlp-error")


@pytest.mark.engine
@pytest.mark.slow
def test_logits_count_toward_the_bound_on_what_is_recorded(cli, small, tmp_path, monkeypatch):
    monkeypatch.setattr(coverage_plan, "MOST_TRACE_BYTES", 2**22)
    (tmp_path / "prompts.txt").write_text("\n".join(many_prompts(24)))
    options = ("--prompts", tmp_path / "prompts.txt", "--max-tokens", 4, "--out", tmp_path / "capture")
    assert cli("record", small, "--scenario", "plain", *options).code == 0
    assert 2**21 < sum(path.stat().st_size for path in tmp_path.rglob("*.bin")) <= 2**22
    ran = cli("judge", tmp_path / "capture", "--out", tmp_path / "run")
    (case,) = llm_parity.load_report(tmp_path / "run").cases
    assert (ran.code, case.coverage.level, case.coverage.positions_compared) == (0, "outputs", 96)
