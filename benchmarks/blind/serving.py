"""The commands that start llama.cpp's and SGLang's servers."""

import shlex
from pathlib import Path

from llm_parity.engines.sglang.environments import python_for
from llm_parity.records.case import Case
from llm_parity.system import hardware
from tests.rigs.installing import conda_environment

SGLANG, SGLANG_RELEASE = "sglang==1.0.1", "sglang 1.0.1"


def llama_server(build: int, file: Path, *flags: str) -> str:
    folder = conda_environment(f"conda-llama-cpp-{build}", f"llama.cpp={build}=cpu*")
    words = [folder / "bin" / "llama-server", "-m", file, *flags, "--host", "127.0.0.1", "--port", "{port}"]
    return shlex.join(map(str, words))


def sglang_serve(model: Path, *flags: str) -> str:
    python = python_for(Case(model="", engine=SGLANG), print)
    on_cpu = () if hardware.gpus() else ("--device", "cpu", "--attention-backend", "torch_native")
    words = [Path(python).with_name("sglang"), "serve", model, "--max-total-tokens", 8192, "--sleep-on-idle"]
    return "TORCHDYNAMO_DISABLE=1 " + shlex.join(map(str, [*words, *on_cpu, *flags]))
