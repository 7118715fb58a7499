"""From --engine to an engine. A new one is a folder here and a line in `_kind`."""

import os
import shutil
from pathlib import Path

from llm_parity.engines.llama_cpp.engine import LlamaCppEngine
from llm_parity.engines.protocol import Engine, Traits
from llm_parity.engines.servers.engine import LaunchedEngine, RunningEngine
from llm_parity.engines.transformers.engine import TransformersEngine
from llm_parity.engines.vllm.engine import VllmEngine
from llm_parity.errors import InputError, did_you_mean
from llm_parity.records.case import Case
from llm_parity.system import secrets
from llm_parity.system.progress import Say

Kind = type[VllmEngine] | type[TransformersEngine] | type[LlamaCppEngine] | type[LaunchedEngine] | type[RunningEngine]


def _kind(case: Case) -> Kind:
    spec = case.engine.lower()
    if case.launch:
        return LaunchedEngine
    if spec.startswith(("http://", "https://")):
        return RunningEngine
    if spec == "llama.cpp":
        return LlamaCppEngine
    if spec == "transformers":
        return TransformersEngine
    if spec == "vllm" or spec.startswith(("vllm==", "vllm@")):
        return VllmEngine
    raise InputError(
        f"Unknown engine {secrets.scrub(case.engine)!r}.{did_you_mean(spec, ['vllm', 'transformers', 'llama.cpp'])} "
        "Choose vllm, vllm==VERSION, vllm@WHEEL, transformers, llama.cpp, or a server's URL."
    )


def traits_of(case: Case) -> Traits:
    """Also refuses engine options that cannot work, before anything starts."""
    kind = _kind(case)
    if case.engine_python and not shutil.which(os.path.expanduser(case.engine_python)):
        raise InputError(f"--engine-python {case.engine_python} is not a program. Name an environment's bin/python.")
    kind.validate(case)
    return kind.traits


def create(case: Case, scratch: Path, say: Say) -> Engine:
    return _kind(case)(case, scratch, say)
