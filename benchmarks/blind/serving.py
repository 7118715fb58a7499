"""The commands that start llama.cpp's and SGLang's servers."""

import shlex
from pathlib import Path

from suites import chat_models
from tests.rigs.installing import conda_environment

SGLANG, SGLANG_RELEASE = "sglang==1.0.1", "sglang 1.0.1"


def llama_server(build: int, file: Path, *flags: str) -> str:
    folder = conda_environment(f"conda-llama-cpp-{build}", f"llama.cpp={build}=cpu*")
    words = [folder / "bin" / "llama-server", "-m", file, *flags, "--host", "127.0.0.1", "--port", "{port}"]
    return shlex.join(map(str, words))


def sglang_serve(model: Path, *flags: str) -> str:
    return chat_models.sglang_serve(model, *flags, engine=SGLANG)
