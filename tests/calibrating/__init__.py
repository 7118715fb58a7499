"""Checkpoints that llm-compressor calibrates. It pins its libraries, so it has an environment of its own."""

import subprocess
import sys
from pathlib import Path

from llm_parity.engines.installing import uv
from llm_parity.errors import SetupError
from llm_parity.system import cache, hardware
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS, PASSAGE
from suites.variants import built

_REQUIREMENT = "llmcompressor==0.15.0"
_SCRIPT = Path(__file__).with_name("calibrate.py")
_OVERRIDES = Path(__file__).parents[2] / "requirements" / "cpu-overrides.txt"
_SECONDS = 1800


def _install(folder):
    uv("venv", "--relocatable", "--python", sys.executable, str(folder))
    install = ["pip", "install", "--python", str(folder / "bin" / "python"), _REQUIREMENT]
    if hardware.gpus():
        uv(*install, pip_links=False)
        return
    install += ["--overrides", str(_OVERRIDES)]
    try:
        uv(*install)
    except SetupError:
        uv(*install, "--torch-backend", "cpu")  # The usual index has no CPU build of torch.


def calibrated(model, recipe):
    """`recipe` is a name in calibrate.py. The texts are others than those that the harness compares on."""
    texts = [PASSAGE, *(prompt.prompt for prompt in DEFAULT_PROMPTS if prompt.prompt)]

    def build(folder):
        python = cache.entry("engines", _REQUIREMENT.replace("==", "-"), _install) / "bin" / "python"
        subprocess.run([python, "-I", _SCRIPT, model, recipe, folder, *texts], check=True, timeout=_SECONDS, cwd=folder)

    return built(recipe, build, model, _SCRIPT.read_text())
