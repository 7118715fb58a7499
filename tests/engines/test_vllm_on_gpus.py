"""The plumbing of the GPU path. No GPU runs here, so these show nothing about kernels."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from llm_parity.engines.protocol import EngineFailure, all_errors_in_log
from llm_parity.engines.vllm import environments, settings, toolchain
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.worker.parity_worker.forking import may_fork
from suites.findings import said
from tests.needs import program

WORKER = Path(settings.__file__).parents[2] / "worker"
READY = toolchain.Toolchain(
    for_cpu=False,
    torch="2.13.0",
    cuda="13.0",
    compiler=True,
    python_headers=True,
    compiles_sampler=True,
    nvcc=True,
    ninja=True,
)


def test_with_a_gpu_the_makers_build_is_used_compiled_too_and_without_tf32(gpus, tiny_model):
    assert environments.requirement("vllm==0.31.0") == "vllm==0.31.0"
    assert [case.scenario for case in plan(tiny_model, Options())] == ["standard", "compiled"]
    assert settings.environment(False, 1, on_gpu=True)["TRITON_F32_DEFAULT"] == "ieee"


@pytest.mark.parametrize(
    ("wanted", "cuda"),
    [
        ("vllm==0.32.0", 13),
        ("https://example.invalid/vllm-0.32.0%2Bcu129-cp38.whl", 12),
        ("/vllm-0.32.0+cpu.whl", None),
    ],
)
def test_a_wheels_cuda_is_known_before_it_is_downloaded(gpus, wanted, cuda):
    assert environments.cuda_of(wanted) == cuda


@pytest.mark.parametrize(
    ("lacks", "words", "in_eager_mode"),
    [
        ({"compiler": False}, "build-essential", True),
        ({"python_headers": False}, "python3-dev", True),
        ({"cuda": None}, "has no CUDA", True),
        ({"nvcc": False}, "CUDA toolkit", False),
        ({"ninja": False}, "package ninja", False),
    ],
)
def test_a_missing_tool_is_named_with_its_remedy_where_it_is_needed(gpus, lacks, words, in_eager_mode):
    found = READY.model_copy(update=lacks)
    assert toolchain.problems(READY, True, {}) == []
    assert [words in line for line in toolchain.problems(found, True, {})] == [True]
    assert bool(toolchain.problems(found, False, {})) == in_eager_mode
    assert bool(toolchain.problems(found, True, {"VLLM_USE_FLASHINFER_SAMPLER": "0"})) == in_eager_mode


@pytest.mark.parametrize(
    ("release", "variables", "is_refused"),
    [("0.32.0", {}, True), ("0.36.0", {}, False), ("0.36.0", {"VLLM_USE_FLASHINFER_SAMPLER": "1"}, True)],
)
def test_later_releases_sample_without_nvcc(gpus, release, variables, is_refused):
    found = READY.model_copy(update={"nvcc": False, "vllm": release})
    assert bool(toolchain.problems(found, True, variables)) == is_refused


def test_the_toolchain_is_looked_for_as_the_engine_would(tmp_path):
    bare = toolchain.of_interpreter(sys.executable, {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), "CC": ""})
    assert (bare.compiler, bare.nvcc) == (False, False)
    assert bare.ninja == Path(sys.executable).with_name("ninja").exists()
    assert toolchain.of_interpreter(sys.executable, {"CC": program("gcc")}).compiler


@pytest.mark.parametrize(
    ("machine", "variables", "words"),
    [({"driver": "570.86", "cuda": "12.8"}, {}, "needs 580 or newer"), ({}, {"CC": "no-such-cc"}, "C compiler")],
)
def test_a_machine_that_is_not_ready_is_inconclusive_and_nothing_is_installed(
    gpus, tiny_model, tmp_path, monkeypatch, machine, variables, words
):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    gpus.set(80, **machine)
    with Session() as session:
        case = plan(tiny_model, Options(engine="vllm==0.31.0", engine_env=variables, format="bin"))[0]
        result = run_case(session, case).result
    assert (result.verdict, words in said(result, "inconclusive")) == ("inconclusive", True)
    assert not [*tmp_path.glob("cache/engines/*"), *tmp_path.glob("cache/checkpoints/*")]


def test_a_full_gpu_is_inconclusive(gpus, tiny_model):
    gpus.set(2)
    with Session() as session:
        result = run_case(session, plan(tiny_model, Options(engine="vllm==0.31.0"))[0]).result
    assert (result.verdict, "have filled the GPUs" in said(result, "inconclusive")) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable", "build-essential"),
        ("main.c:5:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "package ninja"),
        ("RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "CUDA toolkit"),
        ("ImportError: libcudart.so.13: cannot open shared object file", "this driver's CUDA"),
        ("RuntimeError: Device string must not be empty", "needs a GPU"),
        ("ERROR [registry.py:9] ModuleNotFoundError: No module named 'torchvision'", "package torchvision"),
        (
            "ValueError: Hugging Face Hub is in offline mode. Download the kernel while online first",
            "use_kernels=false",
        ),
        ("WARNING [import_utils.py:9] ModuleNotFoundError: No module named 'deep_gemm'", None),
        ("Ignore import error when loading gemma: '_OpNamespace' 'sgl_kernel' object has no attribute 'norm'", None),
        ("ModuleNotFoundError: No module named 'vllm._C'", None),
        ("KeyError: 'layers.0.mlp.down_proj.weight'", None),
    ],
)
def test_what_the_machine_lacks_is_never_load_failed(tmp_path, line, words):
    (tmp_path / "log").write_text(f"INFO loading\n{line}\nRuntimeError: Engine core initialization failed.\n")
    failure = EngineFailure.judged("load-failed", "The engine failed.", all_errors_in_log(tmp_path / "log"))
    assert failure.verdict == ("inconclusive" if words else "load-failed")
    assert (words or "") in str(failure)


@pytest.mark.parametrize(("status", "forks"), [(3, True), (0, False)], ids=["not started", "started"])
def test_a_process_in_which_the_driver_has_started_is_not_forked(tmp_path, status, forks):
    (tmp_path / "cuda.c").write_text(f"int cuCtxGetCurrent(void **context) {{ return {status}; }}")
    library = tmp_path / "libcuda.so.1"
    subprocess.run([program("gcc"), "-shared", "-Wl,-soname,libcuda.so.1", "-o", library, tmp_path / "cuda.c"])
    script = f"import ctypes, parity_worker.forking as f; ctypes.CDLL('{library}'); print(f.may_fork())"
    environment = os.environ | {"PYTHONPATH": str(WORKER), "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == str(forks)


def test_under_wsl_an_engine_with_a_gpu_is_not_forked(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert not may_fork()


@pytest.mark.slow
@pytest.mark.engine
def test_the_engine_knows_its_gpu_from_its_start(gpus, small, tmp_path):
    """The engine is the CPU's build, behind a wrapper that notes what it was given."""
    gpus.set(1, 80)
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\necho "$1 $CUDA_VISIBLE_DEVICES" >> {tmp_path}/seen\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    with Session() as session:
        (case,) = plan(small, Options(engine_python=wrapper, scenario="plain", prompts=["One, two"], max_tokens=2))
        assert run_case(session, case).result.verdict == "pass"
    assert [line.split()[-1] for line in (tmp_path / "seen").read_text().splitlines() if "_main" in line] == ["1"]
