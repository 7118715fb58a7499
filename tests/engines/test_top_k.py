"""A parameter of `Sampling` reaches every kind of engine, and tokens are judged by it."""

import pytest

from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.records.workload import Request, Workload
from suites.findings import said
from tests.engines.test_real_servers import EAGER, VLLM_SERVE
from tests.needs import program
from tests.planted import ENVIRONMENT, fault, planted

pytestmark = pytest.mark.engine


@pytest.fixture
def with_top_k(session, small):
    def run(**options):
        (case,) = plan(small, Options(**options))
        request = Request(token_ids=(504, 1869, 282), max_tokens=16, temperature=1.0, top_k=3, seed=1)
        return run_case(session, case.but(workload=Workload(requests=[request]))).result

    return run


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"engine_env": ENVIRONMENT}, id="vllm"),
        pytest.param({"engine": "transformers"}, id="transformers", marks=pytest.mark.slow),
        pytest.param({"launch": VLLM_SERVE, "engine_env": EAGER}, id="vllm serve", marks=pytest.mark.slow),
        pytest.param({"engine": "llama.cpp"}, id="llama.cpp", marks=pytest.mark.slow),
    ],
)
def test_an_engine_that_honours_top_k_passes(with_top_k, options):
    if options.get("engine") == "llama.cpp":
        program("llama-server")
    result = with_top_k(**options)
    assert (result.verdict, result.coverage.positions_compared > 0) == ("pass", True), result.findings


def test_an_engine_that_ignores_top_k_fails(with_top_k):
    assert "top-k" in said(with_top_k(**planted(fault("sampler_ignores_top_k"))), "token-outside-nucleus")
