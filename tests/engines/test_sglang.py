"""The real SGLang, healthy and with planted faults: its Python class, its server, and a trainer's."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import llm_parity
from llm_parity.engines.protocol import how_it_ended
from llm_parity.engines.sglang import environments, settings
from llm_parity.errors import InputError
from llm_parity.pipeline.case import load_engine, prepare_case, run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records import bisection
from llm_parity.records.case import Case
from llm_parity.records.known_faults import KNOWN_BUG
from llm_parity.system import hardware
from llm_parity.workloads.api import sampling
from suites.architectures.seeded import seeded
from suites.chat_models import sglang_serve, with_template
from suites.findings import said
from tests.planted import fault, in_sglang

engine, slow = pytest.mark.engine, pytest.mark.slow
MLP = "model.layers.1.mlp"
TOO_LARGE = fault("output_scale", module=MLP, by=1.02)


@pytest.fixture(scope="module")
def faults_file(tmp_path_factory):
    return tmp_path_factory.mktemp("sglang") / "faults.json"


@pytest.fixture
def planted(faults_file):
    def variables(*faults):
        faults_file.write_text(json.dumps(faults))
        return in_sglang(faults_file)

    return variables


@pytest.fixture
def on_sglang(check, planted):
    return lambda model, *faults, **options: check(model, engine="sglang", engine_env=planted(*faults), **options)


def python():
    return environments.python_for(Case(model="", engine="sglang"), print)


@engine
def test_a_healthy_engine_passes_all_checks_and_a_block_2_percent_too_large_is_named(on_sglang, small):
    healthy = on_sglang(small, scenario="standard", require="all")
    assert (healthy.verdict, healthy.coverage.level) == ("pass", "blocks"), healthy.errors
    assert {"late arrivals", "the prefix cache", "chunked prefill"} <= set(healthy.coverage.paths)
    assert any("compiled kernels" in gap for gap in healthy.coverage.not_covered) != bool(hardware.gpus())
    faulty = on_sglang(small, TOO_LARGE)
    assert (faulty.verdict, faulty.first_fault) == ("diverged", MLP)


def test_all_leaves_out_what_needs_a_gpu(tiny_model):
    def scenarios(on_gpu):
        return {case.scenario for case in plan(tiny_model, Options(engine="sglang", scenario="all"), on_gpu=on_gpu)}

    assert scenarios(True) - scenarios(False) == (set() if hardware.gpus() else {"compiled", "speculative"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "sglang==new"}, "sglang==1.0.1"),
        ({"engine": "sglang@x.whl"}, "Unknown engine"),
        ({"engine": "sglang==1.0.1", "engine_python": sys.executable}, "each name an engine"),
        ({"engine": "sglang", "engine_arg": {"model_path": "other"}}, "Use MODEL"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(tiny_model, options, words):
    with pytest.raises(InputError, match=words):
        plan(tiny_model, Options(**options))


def test_its_flags_are_read():
    config = settings.read_config({"tp_size": 2, "dp_size": 2, "kv_cache_dtype": "fp8_e4m3", "context_length": 512})
    assert (config.ranks, config.gpu_count, config.quantised_kv_dtype, config.context) == (2, 4, "fp8_e4m3", 512)


def test_killing_itself_is_no_lack_of_memory(tmp_path):
    (log := tmp_path / "log").write_text("loading\n")
    assert "lack of memory" in how_it_ended(-9, log)
    log.write_text("Scheduler hit an exception: Traceback\n")
    assert how_it_ended(-9, log) == "stopped"


@engine
@slow
@pytest.mark.parametrize(
    "scenario", ["pressure", "prompt-logprobs", "chunked-prefill", "weight-reload", "mixed-adapters", "adapter-reload"]
)
def test_it_takes_each_scenarios_path(on_sglang, small, scenario):
    result = on_sglang(small, scenario=scenario, require="all")
    assert result.verdict == "pass", result.findings


@engine
@slow
def test_a_cache_that_outlives_a_reload_is_caught(on_sglang, small, session):
    session.engines.release()
    assert on_sglang(small, fault("cache_kept"), scenario="weight-reload").verdict == "diverged"


@engine
@slow
def test_a_crash_is_given_in_the_engines_words(on_sglang, small):
    result = on_sglang(small, fault("crash"))
    assert result.verdict == "crashed" and "planted.weight" in result.cause.message


@engine
@slow
def test_the_rounding_of_a_sum_over_three_ranks_is_no_fault(on_sglang, small):
    healthy = on_sglang(small, scenario="standard", engine_arg={"tp_size": 3})
    assert (healthy.verdict, healthy.metrics["row_score"] < 6) == ("pass", True), healthy.metrics


@engine
@slow
def test_each_of_two_ranks_is_checked(on_sglang):
    options = {"engine_arg": {"tp_size": 2}}
    healthy = on_sglang(seeded("llama"), require="all", **options)
    assert (healthy.verdict, healthy.coverage.level) == ("pass", "blocks"), healthy.errors
    assert on_sglang(seeded("llama"), TOO_LARGE, **options).first_fault == MLP


@engine
@slow
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_with_graphs_the_pool_shows_the_layer(on_sglang, session, architecture):
    """A CPU has no graphs, so this shows only that the pool is read rightly."""
    session.engines.release()
    graphs = fault("seems_to_have_graphs")
    healthy = on_sglang(seeded(architecture), graphs)
    assert (healthy.verdict, healthy.coverage.level, healthy.engine.compiled) == ("pass", "layers", True), (
        healthy.errors
    )
    assert (
        on_sglang(seeded(architecture), graphs, fault("output_scale", module=MLP, by=-1)).first_fault
        == "model.layers.1"
    )
    session.engines.release()


@engine
@slow
def test_bisect_proves_the_block_and_its_script_stands_alone(cli, planted, session, tmp_path):
    session.engines.release()
    options = {"engine": "sglang", "engine_env": planted(fault("output_scale", module=MLP, by=1.1)), "max_tokens": 2}
    assert llm_parity.check(seeded("llama"), scenario="plain", out=tmp_path / "run", **options).exit_code == 1
    assert cli("bisect", tmp_path / "run", "--out", tmp_path / "found").code == 0
    found, script = bisection.load(tmp_path / "found" / "bisect.json"), tmp_path / "found" / "repro.py"
    assert ([(blame.module, blame.proved) for blame in found.layers], found.repro_confirmed) == ([(MLP, True)], True)
    planted()
    assert subprocess.run([python(), script], timeout=600).returncode == 0


@engine
@slow
def test_compare_names_the_module_in_which_it_is_worse_than_vllm(cli, planted, small, tmp_path):
    variables = [word for item in planted(TOO_LARGE).items() for word in ("--other-engine-env", "=".join(item))]
    ran = cli("compare", small, "--other-engine", "sglang", *variables, "--scenario", "plain", "--out", tmp_path)
    assert ran.code == 1 and llm_parity.load_report(tmp_path).cases[1].evidence.comparison.first_difference
    assert f"The second engine is worse beyond noise in {MLP}." in ran.text


@engine
@slow
def test_its_serve_command_is_checked_inside_and_by_url(check, planted, session):
    model = with_template()
    options = {"launch": sglang_serve(model, "--tool-call-parser", "hermes"), "engine_env": planted()}
    healthy = check(None, scenario="standard", require="all", **options)
    assert (healthy.verdict, healthy.coverage.level, healthy.checks["api"]) == ("pass", "blocks", "passed"), (
        healthy.errors
    )
    url = load_engine(session, prepare_case(session, plan(None, Options(**options))[0])).runner.url
    with Session() as client:
        by_url = run_case(client, plan(model, Options(engine=url, max_tokens=8))[0]).result
    assert by_url.verdict == "pass" and "the prefix cache" in by_url.coverage.paths, by_url.errors
    assert check(None, **options | {"engine_env": planted(TOO_LARGE)}).first_fault == MLP


@engine
@slow
def test_its_server_shows_the_last_token_of_the_vocabulary(check):
    model = with_template(name="hermes-with-tokens", markers="</?tool_call>", layers=(0,))
    result = check(None, launch=sglang_serve(model), max_tokens=2)
    assert (result.verdict, result.checks["text"]) == ("pass", "passed"), result.errors


@engine
@slow
def test_a_wrong_tool_parser_is_named_with_one_that_fits(check):
    result = check(None, launch=sglang_serve(with_template(), "--tool-call-parser", "pythonic"), scenario="tools")
    assert result.verdict == "diverged" and "pythonic" in result.cause.message and "hermes" in result.cause.message


@engine
@slow
def test_its_stream_sends_the_start_of_a_stop_string_with_split_characters(check):
    result = check(None, launch=sglang_serve(with_template(), "--tool-call-parser", "hermes"), scenario="streaming")
    assert result.verdict == "diverged" and all("split characters" in error.where for error in result.errors)
    assert any(finding.code == KNOWN_BUG for finding in result.findings)


@engine
@slow
def test_the_order_of_its_penalties_is_no_fault(check, tmp_path):
    model = with_template()
    (favoured,) = AutoTokenizer.from_pretrained(model).encode(" the")
    mixes = [
        {"repetition_penalty": 0.8, "presence_penalty": 0.5, "frequency_penalty": 2},
        {"repetition_penalty": 0.8, "presence_penalty": 2, "frequency_penalty": 0.5},
        {"repetition_penalty": 2, "logit_bias": {favoured: 20}},
    ]
    bodies = [sampling.leaving_out("") | {"temperature": 0} | mix for mix in mixes]
    (path := tmp_path / "requests.jsonl").write_text("".join(f"{json.dumps(body)}\n" for body in bodies))
    result = check(None, launch=sglang_serve(model, "--tool-call-parser", "hermes"), scenario="tools", prompts=path)
    assert (result.verdict, result.checks["api"]) == ("pass", "passed"), result.errors
    assert "adds logit_bias after the penalties" in said(result, "differs-by-design")


@engine
@slow
@pytest.mark.skipif(bool(hardware.gpus()), reason="With a GPU, SGLang has its kernels.")
def test_a_server_that_dies_for_want_of_a_kernel_is_not_blamed(check):
    result = check(None, launch=sglang_serve(with_template(), "--tool-call-parser", "hermes"), scenario="sampling")
    (reason,) = [finding.message for finding in result.findings if finding.code == "inconclusive"]
    assert result.verdict == "inconclusive" and "no PyTorch fallback" in reason and "embedding_gemma2" not in reason


_TRAINER = """
import sys
sys.path += {paths!r}
import llm_parity, torch, transformers
if __name__ == "__main__":
    llm = llm_parity.SglangEngine(model_path={model!r}, **{arguments!r})
    model = transformers.AutoModelForCausalLM.from_pretrained({model!r}, dtype=torch.float32)
    in_step = llm_parity.check_live(model, llm, max_tokens=4).cases[0]
    model.model.layers[1].mlp.down_proj.weight.data *= 1.05
    stale = llm_parity.check_live(model, llm, max_tokens=4).cases[0]
    print("RESULT", in_step.verdict, stale.verdict, stale.first_fault, in_step.errors)
    llm.shutdown()
"""


@engine
@slow
def test_check_live_finds_a_weight_that_was_not_sent(session, tmp_path):
    session.engines.close()
    arguments = {"disable_cuda_graph": True, "max_total_tokens": 2048, "sleep_on_idle": True}
    arguments |= {} if hardware.gpus() else {"device": "cpu", "attention_backend": "torch_native"}
    paths = [str(Path(llm_parity.__file__).parents[1]), sysconfig.get_path("purelib")]
    (script := tmp_path / "train.py").write_text(
        _TRAINER.format(paths=paths, model=str(seeded("llama")), arguments=arguments)
    )
    ran = subprocess.run(
        ["env", "TORCHDYNAMO_DISABLE=1", python(), script], capture_output=True, text=True, timeout=600
    )
    assert f"RESULT pass diverged {MLP}" in ran.stdout, ran.stdout + ran.stderr[-3000:]
