"""`check_live`, with real training steps and a real vLLM."""

import json
import os
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import llm_parity
from llm_parity.engines.vllm import settings
from llm_parity.system import hardware, processes
from tests import tiny

slow, engine = pytest.mark.slow, pytest.mark.engine


@pytest.fixture
def run(session):
    def in_own_process(*arguments):
        session.engines.close()
        variables = settings.environment(False, 1, bool(hardware.gpus())) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        command = [sys.executable, "-m", "tests.live.training", *map(str, arguments)]
        _, output = processes.run(command, 900, env=os.environ | variables)
        assert "\nRESULT " in output, output[-4000:]
        return json.loads(output.partition("\nRESULT ")[2].splitlines()[0])

    return in_own_process


@slow
@engine
def test_the_example_passes_names_a_tensor_that_is_left_out_and_changes_no_loss(run, tmp_path):
    seen = run("whole_model", tmp_path / "run")
    *whole, partial = seen["steps"]
    assert [(step["verdict"], step["level"], len(step["gap"])) for step in whole] == [("pass", "blocks", 1)] * 2
    assert (partial["verdict"], partial["first"]) == ("diverged", "model.layers.11.mlp")
    assert partial["errors"] == [["weight-unequal", "model.layers.11.mlp.down_proj.weight"]]
    assert seen["losses"] == seen["losses_alone"]
    assert all(seen["untouched"])
    assert llm_parity.load_report(tmp_path / "run").cases[0].checks["checkpoint"] == "not-run"


@slow
@engine
def test_an_adapter_served_apart_or_merged(run, small):
    seen = run("adapter", small)
    verdicts = {name: one["verdict"] for name, one in seen.items()}
    assert [name for name, verdict in verdicts.items() if verdict == "pass"] == ["served", "while merged", "merged"], (
        seen
    )
    assert (seen["stale"]["first"], seen["not merged"]["first"]) == ("model.layers.1.mlp", "model.layers.0.self_attn")


@engine
def test_experts_that_are_not_synced_are_named_after_one_small_step(run, tmp_path):
    seen = run("experts", tiny.write("mixtral", tmp_path, head_dim=32))
    assert (seen["synced"]["verdict"], seen["stale"]["verdict"]) == ("pass", "diverged")
    assert seen["stale"]["errors"] == [["weight-unequal", f"model.layers.{layer}.mlp.experts"] for layer in (0, 1)]


@slow
@engine
def test_an_engine_in_its_own_process_names_the_argument_that_it_needs(run, small):
    assert 'worker_extension_cls="llm_parity.WorkerExtension"' in run("no_extension", small)


def test_a_model_under_fsdp2_is_refused(tiny_model, tmp_path):
    from torch.distributed import device_mesh, fsdp

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh("cpu", (1,)))
        with pytest.raises(llm_parity.InputError, match="DTensor"):
            llm_parity.check_live(model, None)
    finally:
        torch.distributed.destroy_process_group()


def test_what_is_no_model_or_no_engine_is_refused(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    with pytest.raises(llm_parity.InputError, match="transformers or PEFT model"):
        llm_parity.check_live(str(tiny_model), None)
    with pytest.raises(llm_parity.InputError, match=r"must be a vllm\.LLM"):
        llm_parity.check_live(torch.nn.DataParallel(model), "http://localhost:8000")
    with pytest.raises(llm_parity.InputError, match="not in memory"):
        llm_parity.check_live(model.to("meta"), None)
