"""Several cases in a row, on the real engine."""

import pytest

from llm_parity.errors import SetupError
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.run import run_in_turn
from suites.architectures.seeded import seeded
from tests.planted import fault, planted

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
