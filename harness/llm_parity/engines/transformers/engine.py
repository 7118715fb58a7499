"""transformers' `generate`, behind the engine protocol. It shows what a kernel, a cache or a patch does to a model."""

import os
import sys
from typing import Any

from llm_parity.engines.config import EngineConfig
from llm_parity.engines.probed.engine import ProbedEngine
from llm_parity.engines.protocol import Deployment, Traits
from llm_parity.errors import InputError, did_you_mean
from llm_parity.records.case import INSIDE_CHECKS, Case
from llm_parity.records.trace import Remedies
from llm_parity.system import hardware

_ARGUMENTS = (
    "attn_implementation",
    "experts_implementation",
    "cache_implementation",
    "cache_config",
    "prefill_chunk_size",
    "use_kernels",
    "device",
    "patch",
    "tokenizer",
)


class TransformersEngine(ProbedEngine):
    title = "transformers"
    traits = Traits(
        "transformers",
        formats=("as-is", "safetensors", "sharded", "bin", "bnb-nf4", "bnb-int8", "bnb-inflight", "lora"),
        remedies=Remedies(
            tokenizer="Load the tokenizer from {folder} (here: --engine-arg tokenizer={folder}).",
            chat_template="Load the tokenizer from {folder} (here: --engine-arg tokenizer={folder}).",
            stop_tokens="Set eos_token_id to {stops} in generation_config.json, or give it to generate.",
            sampling_defaults="generate applies them to every call that does not set them.",
        ),
        tokenizer_argument="tokenizer",
        forced_tokens=True,
        inside_checks=INSIDE_CHECKS,
        one_at_a_time=True,
        takes_api_chats=False,
        sets_dtype=True,
        reads_gguf=False,
        free_gpu_share=0.0,
    )

    @staticmethod
    def read_config(arguments: dict[str, Any]) -> EngineConfig:
        return EngineConfig(eager_attention=arguments.get("attn_implementation") == "eager")

    @classmethod
    def validate(cls, case: Case) -> None:
        super().validate(case)
        for name in (name for name in case.engine_args if name not in _ARGUMENTS):
            problem = f"The engine transformers has no argument {name}.{did_you_mean(name, _ARGUMENTS)}"
            raise InputError(f"{problem} It has: {', '.join(_ARGUMENTS)}.")

    def existing_python(self) -> str:
        return os.path.expanduser(self._case.engine_python or sys.executable)

    def python(self) -> str:
        return self.existing_python()

    def variables(self, compiled: bool) -> dict[str, str]:
        needed = {"HF_HUB_DISABLE_TELEMETRY": "1"} | ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if hardware.gpus() else {})
        return needed | self._case.engine_env

    def environment(self, python: str, variables: dict[str, str]) -> dict[str, str]:
        return {**os.environ, **variables}

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        chosen: dict[str, Any] = {
            "model": deployment.model.folder.as_posix(),
            "dtype": deployment.dtype,
            "device": "cuda" if deployment.gpus else "cpu",
            "trust_remote_code": deployment.trust_remote_code,
        }
        return chosen | ({"load_in_4bit": True} if deployment.quantise_inflight else {}) | deployment.arguments
