"""Several cases in a row, with the real engine working ahead of the reference."""

import contextlib
from functools import partial

import pytest
import torch

from llm_parity.errors import SetupError
from llm_parity.pipeline.case import prepare_case, run_case
from llm_parity.pipeline.in_turn import run_in_turn
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.reference.threads import on_one_core_until
from llm_parity.system import hardware
from suites.architectures.seeded import seeded
from tests.planted import fault, planted
from tests.waiting import wait_until

on_a_cpu = pytest.mark.skipif(bool(hardware.gpus()), reason="on a GPU the engine and the reference take turns")
BLOCK = "model.layers.1.mlp"


def case_with(*faults):
    return plan(seeded("llama"), Options(max_tokens=2, prompts=["Bread rises"], **planted(*faults)))[0]


@pytest.mark.engine
def test_each_case_keeps_its_own_verdict_also_past_one_that_cannot_start(session):
    healthy, unready = case_with(), case_with()
    cases = [case_with(fault("output_scale", module=BLOCK, by=1.5)), unready, healthy, healthy]

    def prepare(case):
        if case is unready:
            raise SetupError("No room.")
        return prepare_case(session, case)

    results = [done.result for done in run_in_turn(session, cases, prepare)]
    assert [result.verdict for result in results] == ["diverged", "inconclusive", "pass", "pass"]
    assert results[0].first_fault == BLOCK


@pytest.mark.slow
@on_a_cpu
@pytest.mark.engine
def test_the_engine_works_ahead_and_is_stopped_when_the_run_is(session, tmp_path):
    marker = tmp_path / "hanging"
    cases = [case_with(), case_with(fault("hang", marker=str(marker)))]
    with contextlib.closing(run_in_turn(session, cases, partial(prepare_case, session))) as finished:
        assert next(finished).result.verdict == "pass"
        wait_until(marker.exists)
    assert run_case(session, cases[0]).result.verdict == "pass"


def test_the_reference_takes_its_threads_back_once_the_engine_is_done():
    usual, is_done, layer = torch.get_num_threads(), [], torch.nn.Identity()
    with on_one_core_until(lambda: bool(is_done)):
        layer(None)
        assert torch.get_num_threads() == 1
        is_done.append(True)
        layer(None)
        assert torch.get_num_threads() == usual
    with on_one_core_until(lambda: False):
        pass
    assert torch.get_num_threads() == usual
