"""repro.py is whole Python for every kind of case. test_real_searches.py runs it on the engine."""

import subprocess
import sys

import pytest

from llm_parity.bisect import repro
from llm_parity.bisect.fault import Fault
from llm_parity.checks.limits import Limits
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.records.report import EngineIdentity
from suites.variants import add_head, rewrite

BLOCK = "model.layers.1.mlp"
FAULTS = [Fault("numeric", BLOCK), Fault("numeric", ""), Fault("text", "tokenizer"), Fault("crashed", "KeyError")]
CASES = [
    *({"format": name} for name in ("as-is", "bin", "sharded", "bnb-nf4", "bnb-inflight", "lora", "w8a8")),
    *({"scenario": name} for name in ("sampled", "pressure", "prefix-cache", "adapter-reload", "weight-reload")),
]
BY_URL = {"name": "vllm-serve", "engine": "http://127.0.0.1:1"}


def script_for(session, model, shown, name="vllm", **options):
    (case,) = plan(model, Options(max_tokens=2, **options))
    return repro.script(prepare_case(session, case), EngineIdentity(name=name), shown, Limits())


@pytest.mark.parametrize("options", [*CASES, BY_URL], ids=str)
def test_the_script_defines_all_that_it_uses_and_nothing_twice(session, tiny_model, tmp_path, options):
    for number, shown in enumerate(FAULTS):
        script = script_for(session, tiny_model, shown, **options)
        assert "llm_parity" not in script
        (tmp_path / f"repro{number}.py").write_text(script)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F82,F401", tmp_path]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_plain_case_gets_no_code_for_other_kinds(session, tiny_model):
    script = script_for(session, tiny_model, Fault("crashed", "KeyError"), scenario="plain")
    assert "def generate(" in script
    assert not any(word in script for word in ("transformers import", "peft", "safetensors", "Recording", "Arrival"))


def test_an_argument_stays_data(session, tiny_model):
    hostile = "'); import os; os.remove('x') #\n"
    script = script_for(session, tiny_model, FAULTS[0], engine_arg={"served_model_name": hostile})
    assert repr(hostile) in script
    assert hostile not in script


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("options", CASES, ids=str)
def test_the_script_finds_no_fault_in_a_healthy_engine(session, small, tmp_path, options):
    session.engines.close()
    if options == {"scenario": "adapter-reload"}:  # With its prefix cache, vLLM is not healthy there: vllm#42125.
        options = options | {"engine_arg": {"enable_prefix_caching": False}}
    if options == {"scenario": "weight-reload"}:  # On some CPUs, vLLM does not pack a tied head again.
        small = rewrite(small, tmp_path / "untied", add_head, {"tie_word_embeddings": False})
    script = script_for(session, small, FAULTS[0], prompts=["Bread rises"], **options)
    (tmp_path / "repro.py").write_text(script)
    assert subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, timeout=600).returncode == 0
