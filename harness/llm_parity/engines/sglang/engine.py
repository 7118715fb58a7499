"""SGLang's Python class, behind the engine protocol."""

import os
from typing import Any

from packaging.version import Version

from llm_parity.checkpoints.formats.quantised import KINDS
from llm_parity.engines import installing
from llm_parity.engines.probed.engine import ProbedEngine
from llm_parity.engines.protocol import Deployment, Traits
from llm_parity.engines.sglang import environments, settings
from llm_parity.errors import InputError
from llm_parity.records.case import INSIDE_CHECKS, Case
from llm_parity.records.trace import ApiBehaviour, Remedies
from llm_parity.system import hardware

_QUANTISED = ("bnb-nf4", "bnb-int8", "bnb-inflight", *KINDS)


class SglangEngine(ProbedEngine):
    title = "SGLang"
    traits = Traits(
        "sglang",
        formats=("as-is", "safetensors", "sharded", "bin", "lora"),
        on_request=_QUANTISED,
        remedies=Remedies(
            tokenizer="Serve with --tokenizer-path {folder} (here: --engine-arg tokenizer_path={folder}).",
            chat_template="Serve with --tokenizer-path {folder} (here: --engine-arg tokenizer_path={folder}).",
            stop_tokens="Set eos_token_id to {stops} in generation_config.json, or send stop_token_ids with each "
            "request.",
            sampling_defaults="SGLang applies them to every request that does not set them, as transformers' generate "
            "does. --sampling-defaults openai turns that off.",
        ),
        needs_gpu=("compiled", "speculative", *_QUANTISED),
        tokenizer_argument="tokenizer_path",
        forced_tokens=True,
        scheduler=True,
        inside_checks=INSIDE_CHECKS,
        sets_dtype=True,
        reads_gguf=False,
        has_releases=True,
        eager_arguments={"disable_cuda_graph": True},
        ranks_argument="tp_size",
        way_out_of_unpaired_layers="Try --engine-arg model_impl=transformers.",
        free_gpu_share=settings.FREE_GPU_SHARE,
    )
    behaviour = ApiBehaviour(logprobs="greedy", runs_past_eos=True)

    read_config = staticmethod(settings.read_config)

    @classmethod
    def validate(cls, case: Case) -> None:
        environments.requirement(case.engine)
        if "model_path" in case.engine_args:
            raise InputError("The reference needs to know model_path too. Use MODEL, not --engine-arg.")
        super().validate(case)

    @staticmethod
    def releases() -> list[Version]:
        return installing.releases_of("sglang")

    def existing_python(self) -> str | None:
        return environments.existing_python(self._case)

    def python(self) -> str:
        return environments.python_for(self._case, self._say)

    def variables(self, compiled: bool) -> dict[str, str]:
        return settings.environment(compiled, self._config.ranks, bool(hardware.gpus())) | self._case.engine_env

    def environment(self, python: str, variables: dict[str, str]) -> dict[str, str]:
        return installing.with_bytecode(python, {**os.environ, **variables})

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        return settings.arguments(deployment, environments.runs_on_fallbacks(self._case))
