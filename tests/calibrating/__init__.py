"""Checkpoints that llm-compressor calibrates. It pins its libraries, so it has an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import uv

from llm_parity.system import cache, hardware
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS, PASSAGE
from suites.variants import built

_REQUIREMENT = "llmcompressor==0.15.0"
_SCRIPT = Path(__file__).with_name("calibrate.py")
_OVERRIDES = Path(__file__).parents[2] / "requirements" / "cpu-overrides.txt"
_SECONDS = 1800


def _install(folder):
    index = {"UV_DEFAULT_INDEX": os.environ["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in os.environ else {}
    options = {"env": index | dict(os.environ), "timeout": _SECONDS}
    subprocess.run(
        [uv.find_uv_bin(), "venv", "--relocatable", "--python", sys.executable, folder], check=True, **options
    )
    install = [uv.find_uv_bin(), "pip", "install", "--quiet", "--python", folder / "bin" / "python", _REQUIREMENT]
    if not hardware.gpus():
        install += ["--overrides", _OVERRIDES]
        install += [f"--find-links={place}" for place in os.environ.get("PIP_FIND_LINKS", "").split()]
    if subprocess.run(install, **options).returncode:
        subprocess.run([*install, "--torch-backend", "cpu"], check=True, **options)


def calibrated(model, recipe):
    """`recipe` is a name in calibrate.py. The texts are others than those that the harness compares on."""
    texts = [PASSAGE, *(prompt.prompt for prompt in DEFAULT_PROMPTS if prompt.prompt)]

    def build(folder):
        python = cache.entry("engines", _REQUIREMENT.replace("==", "-"), _install) / "bin" / "python"
        subprocess.run([python, "-I", _SCRIPT, model, recipe, folder, *texts], check=True, timeout=_SECONDS, cwd=folder)

    return built(recipe, build, model, _SCRIPT.read_text())
