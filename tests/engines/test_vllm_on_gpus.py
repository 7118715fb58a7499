"""The plumbing of the GPU path. No GPU runs here, so these show nothing about kernels."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import llm_parity
from llm_parity.engines.vllm import environments, settings
from llm_parity.runner.options import Options
from llm_parity.runner.plan import plan
from llm_parity.system import hardware


def test_rows_follow_the_second_model_runners_order():
    path = Path(llm_parity.__file__).parent / "engines" / "vllm" / "worker" / "parity_steps.py"
    spec = importlib.util.spec_from_file_location("parity_steps", path)
    spec.loader.exec_module(steps := importlib.util.module_from_spec(spec))
    padded = torch.tensor([9, 0, 1, 2, 0, 0])
    batch = SimpleNamespace(req_ids=["1-x", "0-y"], query_start_loc_np=np.array([0, 1, 4, 4]), positions=padded)
    runner, seen = SimpleNamespace(prepare_inputs=lambda scheduled, *rest: batch), []
    stop = steps.watch_steps(runner, lambda layout: seen.append(layout()))
    assert runner.prepare_inputs("scheduled", "more") is batch
    stop()
    runner.prepare_inputs("scheduled")
    assert seen == [[("1-x", 9, 1), ("0-y", 0, 3)]]


def test_with_a_gpu_the_makers_build_is_used_compiled_too_and_without_tf32(monkeypatch, tiny_model, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!{sys.executable}\nprint('0, GPU-a, NVIDIA H100\\n1, GPU-b, NVIDIA H100')")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(hardware, "gpus", hardware.gpus.__wrapped__)
    assert hardware.gpus() == {"1": "NVIDIA H100"}
    assert environments.requirement("vllm==0.31.0") == "vllm==0.31.0"
    assert [case.scenario for case in plan(tiny_model, Options())] == ["plain", "compiled"]
    assert settings.environment(False, 1, on_gpu=True)["TRITON_F32_DEFAULT"] == "ieee"
