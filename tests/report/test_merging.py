"""`parity report A B`: a result takes another's place only where both are of the same case."""

from pathlib import Path

import pytest

from llm_parity.records.identity import settings_digest
from llm_parity.report.changes import with_changes
from llm_parity.report.headline import headline
from llm_parity.report.merging import merge
from tests.stored import failing, night, passing

GOOD = passing()
BAD = GOOD.but(verdict="diverged", first_fault="model.layers.1.mlp")


def with_options(result, **options):
    case = result.case.but(**options)
    return result.but(case=case, settings=settings_digest(case))


def merged(*results):
    return merge([(Path(f"run{at}"), night(at, result)) for at, result in enumerate(results, 1)])[0]


OTHERS = {
    "engine arguments": with_options(GOOD, engine_args={"enable_prefix_caching": False}),
    "variables": with_options(GOOD, engine_env={"VLLM_ATTENTION_BACKEND": "TRITON_ATTN"}),
    "prompts": GOOD.but(workload=GOOD.workload.but(requests=GOOD.workload.requests[:1])),
    "a checkpoint of the same name": with_options(GOOD, model="other/SmolLM2-135M").but(
        checkpoints=(GOOD.checkpoints[0].but(files={"model.safetensors": "0" * 64}),)
    ),
    "hardware": GOOD.but(hardware=GOOD.hardware.but(gpus=("H100",))),
}


@pytest.mark.parametrize("what", OTHERS)
def test_a_pass_of_another_case_leaves_the_failure_standing(what):
    report = merged(BAD, OTHERS[what])
    assert [case.verdict for case in report.cases] == ["diverged", "pass"]
    assert len({case.id for case in report.cases}) == 2
    assert headline(report)[0] == "fail"
    assert "fixed" not in [change.kind for change in report.changes]


@pytest.mark.parametrize(
    "later",
    [GOOD, GOOD.but(engine=GOOD.engine.but(version="0.33.0")), with_options(GOOD, model="/moved/SmolLM2-135M")],
    ids=["the same", "a newer engine", "the same files elsewhere"],
)
def test_a_later_pass_of_the_same_case_is_a_fix(later):
    report = merged(BAD, later)
    assert [(case.id, case.verdict) for case in report.cases] == [(GOOD.id, "pass")]
    assert [change.kind for change in report.changes] == ["fixed"]


def test_a_later_run_that_judged_nothing_does_not_turn_a_failure_green():
    assert headline(merged(BAD, GOOD.but(verdict="inconclusive")))[0] != "pass"


def test_of_two_nights_the_later_is_judged_and_the_earlier_is_its_baseline():
    gone, before = GOOD.but(id="gone/as-is/vllm/bfloat16/plain"), failing()
    now = with_options(before, engine_args={"max_num_seqs": 4}).but(command="parity check tonight")
    nights = [with_changes(night(1, gone, before), []), with_changes(night(2, now), [])]
    report, _ = merge([(Path(one.id), one) for one in nights])
    assert [case.command for case in report.cases] == ["parity check tonight"]
    assert (gone.id, "missing") in [(change.case, change.kind) for change in report.changes]
    assert report.baseline == "night1"
