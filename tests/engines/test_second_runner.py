"""vLLM's second model runner and async scheduling, which GPUs use. The scheduling is real, and the kernels a CPU's."""

import json

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import llm_parity
from llm_parity.bisect.layers import prove
from llm_parity.records import bisection
from suites.findings import said
from tests import tiny
from tests.planted import ENVIRONMENT, SECOND_RUNNER, fault

pytestmark = [pytest.mark.engine, pytest.mark.slow]
MLP = "model.layers.1.mlp"
PROMPTS = ["The cat sat on", "One, two, three, four"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its head favours the characters at which the `stop` scenario stops."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny.write("llama", folder, head_dim=64, max_position_embeddings=1024, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" .r").ids] *= 4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def on(runner, *faults, is_async=True):
    settings = {"planted": list(faults), "async_scheduling": is_async}
    return {"engine_env": runner, "engine_arg": {"additional_config": settings}, "require": "all"}


@pytest.mark.parametrize(
    ("scenario", "is_async"),
    [
        (scenario, is_async)
        for is_async in (True, False)
        for scenario in ("plain", "batch", "prefix-cache", "chunked-prefill", "stop")
    ],
)
def test_a_healthy_engine_passes_every_check(check, model, tmp_path, scenario, is_async):
    witness = fault("says_what_runs", file=str(tmp_path / "runs.json"))
    options = on(SECOND_RUNNER, witness, is_async=is_async)
    result = check(model, scenario=scenario, prompts=PROMPTS, max_tokens=12, **options)
    assert (result.verdict, set(result.checks.values())) == ("pass", {"passed"}), result.findings
    runs = json.loads((tmp_path / "runs.json").read_text())
    assert runs == {"runner": "vllm.v1.worker.cpu.model_runner", "async": is_async}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ({"phase": "prefill"}, "prefill steps only"),
        ({"phase": "decode"}, "decode steps only"),
        ({"prompt_length": len(PROMPTS[1])}, "request 1"),
    ],
    ids=["prefill", "decode", "one request"],
)
def test_a_fault_is_located(check, model, rows, words):
    result = check(model, prompts=PROMPTS, **on(SECOND_RUNNER, fault("output_scale", module=MLP, by=1.3, **rows)))
    assert (result.verdict, result.first_fault) == ("diverged", MLP)
    assert words in said(result, "mlp-error")


@pytest.mark.parametrize("runner", [SECOND_RUNNER, ENVIRONMENT], ids=["second runner", "first runner"])
def test_bisect_proves_the_blame_though_the_engine_runs_past_a_stop(cli, session, model, tmp_path, runner):
    options = on(runner, fault("output_scale", module=MLP, by=1.5, phase="decode"))
    report = llm_parity.check(model, scenario="stop", prompts=PROMPTS, max_tokens=12, out=tmp_path / "run", **options)
    assert (report.exit_code, report.cases[0].checks["scenario"]) == (1, "passed")
    # Before the search takes the stops away.
    assert [blame.proved for blame in prove(session, report.cases[0].case, MLP, lambda: None)] == [True]
    ran = cli("bisect", tmp_path / "run", "--out", tmp_path / "found")
    assert ran.code == 0, ran.text
    found = bisection.load(tmp_path / "found" / "bisect.json")
    assert [(blame.module, blame.proved) for blame in found.layers] == [(MLP, True)]
