"""What vLLM needs on a GPU beside the wheel: a driver that fits it, and compilers for the kernels that it builds."""

import os
import sys
from pathlib import Path

from packaging.version import Version
from pydantic import BaseModel

from llm_parity.engines import lacking
from llm_parity.errors import SetupError
from llm_parity.system import nvidia, processes

_SCRIPT = Path(__file__).parents[2] / "worker" / "parity_toolchain.py"
_MARK = "parity-toolchain "
_SAMPLES_WITHOUT_NVCC = (0, 34)


class Toolchain(BaseModel):
    for_cpu: bool
    vllm: str | None = None
    torch: str | None
    cuda: str | None
    compiler: bool
    python_headers: bool
    compiles_sampler: bool
    nvcc: bool
    ninja: bool


def of_interpreter(python: str, variables: dict[str, str]) -> Toolchain:
    code, output = processes.run([python, str(_SCRIPT)], 120, env={**os.environ, **variables})
    for line in output.splitlines():
        if line.startswith(_MARK):
            return Toolchain.model_validate_json(line.removeprefix(_MARK))
    raise SetupError(f"{python} {processes.describe_exit(code)}: {output.strip()[-300:]} Check --engine-python.")


def once_installed(release: str | None, cuda: int | None, variables: dict[str, str]) -> Toolchain:
    """Return the toolchain of an environment that is yet to be built.

    It gets this process's Python, and the wheel brings ninja.
    """
    brought = {"for_cpu": cuda is None, "torch": None, "cuda": str(cuda), "compiles_sampler": True, "ninja": True}
    return of_interpreter(sys.executable, variables).model_copy(update=brought | {"vllm": release})


def problems(toolchain: Toolchain, compiled: bool, variables: dict[str, str]) -> list[str]:
    """Return what the toolchain lacks, each with its remedy."""
    if toolchain.for_cpu:
        return []
    lines = []
    if toolchain.cuda is None and toolchain.torch is not None:
        lines.append(f"The engine's torch ({toolchain.torch}) has no CUDA. Install vLLM again, with torch from PyPI.")
    if toolchain.cuda and (too_old := nvidia.driver_problem(int(toolchain.cuda.partition(".")[0]))):
        lines.append(too_old)
    if not toolchain.compiler:
        lines.append(f"Triton needs a C compiler, even in eager mode. {lacking.COMPILER}")
    if not toolchain.python_headers:
        lines.append(f"Triton needs Python.h, even in eager mode. {lacking.PYTHON_HEADERS}")
    asked = {**os.environ, **variables}.get("VLLM_USE_FLASHINFER_SAMPLER")
    falls_back = toolchain.vllm is not None and Version(toolchain.vllm).release >= _SAMPLES_WITHOUT_NVCC
    sampler = asked != "0" and (asked is not None or not falls_back)
    if compiled and sampler and toolchain.compiles_sampler:
        if not toolchain.nvcc:
            lines.append(f"In compiled mode vLLM builds FlashInfer's sampler, which needs nvcc. {lacking.NVCC}")
        if not toolchain.ninja:
            lines.append(f"In compiled mode vLLM builds FlashInfer's sampler, which needs ninja. {lacking.NINJA}")
    return lines
