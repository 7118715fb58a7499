"""Finds or builds the Python environment that SGLang runs in."""

import importlib.util
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from llm_parity.engines import installing
from llm_parity.engines.sglang import fallbacks
from llm_parity.errors import SetupError
from llm_parity.records.case import Case
from llm_parity.system import cache, hardware
from llm_parity.system.progress import Notice, Say

DEFAULT_VERSION = "1.0.1"
"""The newest that has been tested."""
TORCH_ON_A_CPU = "torch==2.13.0+cpu"
"""The one that has been tested. SGLang's own pin is for its kernels, which a CPU does without."""
_IMPORTED_ON_A_CPU = """
    aiohttp anthropic apache-tvm-ffi blake3 compressed-tensors einops fastapi gguf meteorjson mistral-common msgspec
    openai orjson partial-json-parser pillow prometheus-client psutil pybase64 python-multipart pyzmq requests scipy
    sentencepiece setproctitle soundfile tiktoken torch torchvision transformers uvicorn uvloop watchfiles xgrammar
    xxhash zstandard
""".split()  # noqa: SIM905
"""Of the packages that it asks for. The others are for CUDA, or have no part in serving text."""
_IMPORTED_UNASKED = ("dill", "jsonschema", "triton")
_FOR_REPRO = "peft"
BESIDE_IT_ON_GPUS = (_FOR_REPRO, "bitsandbytes")
AS_ITS_MAKERS_SAY = "--prerelease=allow"


def requirement(spec: str) -> str:
    return f"sglang=={installing.version_in(spec, DEFAULT_VERSION)}"


def existing_python(case: Case) -> str | None:
    """Return the interpreter to use, where none has to be built."""
    if case.engine_python:
        return os.path.expanduser(case.engine_python)
    if "==" not in case.engine and importlib.util.find_spec("sglang"):
        return sys.executable
    folder = cache.area("engines") / _entry_name(requirement(case.engine))
    return str(folder / "bin" / "python") if folder.is_dir() else None


def runs_on_fallbacks(case: Case) -> bool:
    if (python := existing_python(case)) is None:
        return not hardware.gpus()
    return any(Path(shutil.which(python) or python).parents[1].glob(f"lib/*/site-packages/{fallbacks.NAME}.pth"))


def python_for(case: Case, say: Say) -> str:
    python, wanted = existing_python(case), requirement(case.engine)
    if python and (case.engine_python or python == sys.executable):
        return python
    if case.no_install and not python:
        raise SetupError(
            f"{wanted} is not installed, and --no-install forbids building an environment. "
            "Name an interpreter that has it with --engine-python."
        )
    return str(cache.entry("engines", _entry_name(wanted), lambda folder: _build(wanted, folder, say)) / "bin/python")


def _entry_name(wanted: str) -> str:
    packages = (TORCH_ON_A_CPU, _IMPORTED_ON_A_CPU, _IMPORTED_UNASKED)
    for_cpu = not hardware.gpus() and (packages, Path(fallbacks.__file__).read_text())
    return f"{wanted.replace('==', '-')}-{cache.digest(for_cpu, sys.version_info[:2], sys.base_prefix)}"


def _build(wanted: str, folder: Path, say: Say) -> None:
    on_gpu, doing = bool(hardware.gpus()), f"Installing {wanted}"
    cache.require_space(folder, installing.GPU_BYTES if on_gpu else installing.CPU_BYTES, doing)
    say(Notice(f"{doing} into {cache.area('engines')}"))
    install = installing.new_environment(folder)
    if on_gpu:
        installing.uv(*install, AS_ITS_MAKERS_SAY, wanted, *BESIDE_IT_ON_GPUS, pip_links=False)
        return
    installing.uv(*install, "--no-deps", wanted)
    packages = next(folder.glob("lib/*/site-packages"))
    (sglang,) = metadata.distributions(name="sglang", path=[str(packages)])
    asked = [Requirement(line) for line in sglang.requires or ()]
    needed = [str(item) for item in asked if canonicalize_name(item.name) in _IMPORTED_ON_A_CPU and not item.marker]
    (overrides := folder / "overrides.txt").write_text(f"{TORCH_ON_A_CPU}\n")
    installing.install_for_cpu(
        folder, [*install, "--override", str(overrides), *needed, *_IMPORTED_UNASKED, _FOR_REPRO]
    )
    shutil.copyfile(fallbacks.__file__, packages / f"{fallbacks.NAME}.py")
    (packages / f"{fallbacks.NAME}.pth").write_text(f"import {fallbacks.NAME}\n")
