"""A compiled vLLM, read through its KV cache. The CPU build compiles one whole graph, in which no hook fires."""

import json

import numpy as np
import pytest
import torch

from llm_parity.engines.protocol import TraceRequest
from llm_parity.pipeline.case import load_engine, prepare_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.records.trace import LOGITS
from suites.architectures.seeded import seeded
from suites.findings import said
from tests import tiny
from tests.planted import DIALS, SECOND_RUNNER, TRITON_KERNELS, fault

pytestmark = [pytest.mark.engine, pytest.mark.slow]
MLP = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def faults_file(tmp_path_factory):
    return tmp_path_factory.mktemp("dials") / "faults.json"


@pytest.fixture
def dialled(faults_file):
    """Gives the options of a compiled engine with these faults. One load serves all tests."""

    def options(*faults, **variables):
        faults_file.write_text(json.dumps(faults))
        return {"scenario": "compiled", "engine_env": DIALS | variables | {"PLANTED_FILE": str(faults_file)}}

    return options


def test_the_logits_are_equal_bit_for_bit_with_and_without_the_probes(session, small, dialled, tmp_path):
    prepared = prepare_case(session, plan(small, Options(**dialled(), max_tokens=8))[0])
    engine, workload, tokenizer = load_engine(session, prepared), prepared.workload, prepared.files.tokenizer
    untouched = engine.runner.generate(workload, tokenizer)
    pairing = engine.taps.pair_modules()
    traces = [
        engine.trace(workload, TraceRequest(tmp_path / name, taps), tokenizer)
        for name, taps in (("logits", []), ("layers", pairing.taps))
    ]
    assert engine.runner.identity.compiled and pairing.from_cache
    assert traces[1].recorded(pairing.taps) == pairing.taps
    assert [output.top for output in untouched] == [output.top for output in traces[1].completions]
    rows = np.arange(len(traces[0].ranks[0].logit_rows))
    assert len(rows) and torch.equal(*(trace.ranks[0].read(LOGITS, rows) for trace in traces))


def test_a_fault_in_both_modes_is_narrowed_to_its_block_by_an_eager_run(check, small, dialled):
    result = check(small, **dialled(fault("dial", module=MLP, by=1.03)))
    assert (result.verdict, result.coverage.level, result.first_fault) == ("diverged", "layers", MLP)
    assert "the compiled engine showed model.layers.1." in said(result, "eager-run")


def test_a_fault_of_the_compiled_graph_alone_is_called_that(check, small, dialled):
    result = check(small, **dialled(fault("dial", module=MLP, by=1.03, only_compiled=True, phase="decode")))
    assert (result.verdict, result.first_fault, result.cause.code) == ("diverged", "model.layers.1", "needs-compiler")
    assert "mlp" in said(result, "layer-error") and "in decode steps only" in said(result, "layer-error")


@pytest.mark.parametrize(
    ("architecture", "block", "unread"),
    [
        ("mixtral", "block_sparse_moe", "choice of experts"),
        ("deepseek_v3", "self_attn", ""),
        ("lfm2", None, "state of"),
    ],
)
def test_experts_latent_attention_and_hybrids(check, dialled, architecture, block, unread):
    healthy = check(seeded(architecture), **dialled(), require="all")
    assert (healthy.verdict, healthy.coverage.level) == ("pass", "layers"), healthy.errors
    assert unread in " ".join(healthy.coverage.not_covered)
    if block:
        faulty = fault("dial", module=f"model.layers.1.{block}", by=1.1, only_compiled=True)
        assert check(seeded(architecture), **dialled(faulty)).first_fault == "model.layers.1"


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        pytest.param({}, {"tensor_parallel_size": 2}, id="two ranks"),
        pytest.param(SECOND_RUNNER, {}, id="second runner"),
        pytest.param(TRITON_KERNELS, {"kv_cache_dtype": "fp8"}, id="FP8 cache"),
    ],
)
def test_other_ways_to_run(check, tmp_path, dialled, variables, arguments):
    model = tiny.write("llama", tmp_path / "model", head_dim=64, max_position_embeddings=1024)

    def checked(*faults):
        return check(
            model, **dialled(*faults, **variables), engine_arg=arguments, dtype="float16", prompts=["The cat sat on"]
        )

    healthy = checked()
    assert (healthy.verdict, healthy.coverage.level, healthy.engine.compiled) == ("pass", "layers", True), (
        healthy.errors
    )
    assert checked(fault("dial", module=MLP, by=1.3, only_compiled=True)).first_fault == "model.layers.1"
