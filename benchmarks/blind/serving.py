"""The commands that start llama.cpp's and SGLang's servers."""

import shlex
import subprocess
from pathlib import Path

from llm_parity.engines.sglang.environments import python_for
from llm_parity.records.case import Case
from llm_parity.system import cache, hardware
from tests.needs import program

SGLANG, SGLANG_RELEASE = "sglang==1.0.1", "sglang 1.0.1"


def llama_server(build: int, file: Path, *flags: str) -> str:
    words = [_llama_cpp(build) / "bin" / "llama-server", "-m", file, *flags, "--host", "127.0.0.1", "--port", "{port}"]
    return shlex.join(map(str, words))


def _llama_cpp(build: int) -> Path:
    """An unmodified build from conda-forge. It is installed in its place, since conda's files hold their own path."""
    folder = cache.area("engines") / f"conda-llama-cpp-{build}"
    if not (folder / "ready").exists():
        create = [program("micromamba"), "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
        command = [*create, "--prefix", folder, f"llama.cpp={build}=cpu*"]
        subprocess.run(command, check=True, timeout=1800, stdout=subprocess.DEVNULL)
        (folder / "ready").touch()
    return folder


def sglang_serve(model: Path, *flags: str) -> str:
    python = python_for(Case(model="", engine=SGLANG), print)
    on_cpu = () if hardware.gpus() else ("--device", "cpu", "--attention-backend", "torch_native")
    words = [Path(python).with_name("sglang"), "serve", model, "--max-total-tokens", 8192, "--sleep-on-idle"]
    return "TORCHDYNAMO_DISABLE=1 " + shlex.join(map(str, [*words, *on_cpu, *flags]))
