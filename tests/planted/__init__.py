"""Options that plant faults in a real vLLM, through a plugin. The product knows nothing of them."""

import os
from pathlib import Path

SITE = Path(__file__).parent / "site"
ENVIRONMENT = {"PYTHONPATH": str(SITE)}
DIALS = ENVIRONMENT | {"PLANTED_DIALS": "1"}
"""For faults of the kind `dial`, which work in a compiled graph too."""
SECOND_RUNNER = {
    "PYTHONPATH": os.pathsep.join(map(str, (SITE, SITE.with_name("second_runner")))),
    "TRITON_INTERPRET": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}
"""The runner that GPUs use. It is slow for each token of the vocabulary, so it suits tiny models."""
TRITON_KERNELS = SECOND_RUNNER | {"PLANTED_KERNELS": "1"}
"""And the kernels of GPUs for 4-bit weights and FP8. The interpreter multiplies no bfloat16."""


def fault(kind, **settings):
    return {"kind": kind, **settings}


def planted(*faults, **engine_arguments):
    """The faults travel as an engine argument, so that one import of vLLM serves every test."""
    arguments = {"additional_config": {"planted": list(faults)}} if faults else {}
    return {"engine_env": ENVIRONMENT, "engine_arg": arguments | engine_arguments}


def in_sglang(faults_file):
    """The variables that make SGLang follow the faults in this JSON file."""
    return {"PYTHONPATH": str(SITE.with_name("sglang")), "PLANTED_FILE": str(faults_file)}
