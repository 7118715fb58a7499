"""vLLM's Python class, behind the engine protocol."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.formats.quantised import IN_4_BITS, KINDS
from llm_parity.engines import installing
from llm_parity.engines.probed.engine import ProbedEngine
from llm_parity.engines.protocol import Deployment, EngineFailure, LoadedEngine, Traits
from llm_parity.engines.vllm import environments, flags, settings, streams, toolchain
from llm_parity.errors import SetupError
from llm_parity.records.case import INSIDE_CHECKS, Case
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Remedies
from llm_parity.system import cache, hardware
from llm_parity.worker.parity_worker.messages import Greeting

_SHORTER_CONTEXT = re.compile(r"(?:than the derived max_model_len \(\w+=|estimated maximum model length is )(\d+)")


class VllmEngine(ProbedEngine):
    title = "vLLM"
    traits = Traits(
        "vllm",
        formats=("as-is", "safetensors", "sharded", "bin", "bnb-nf4", "bnb-int8", "bnb-inflight", "lora", *KINDS),
        remedies=Remedies(
            tokenizer="Serve with --tokenizer {folder} (here: --engine-arg tokenizer={folder}).",
            chat_template="Serve with --tokenizer {folder} (here: --engine-arg tokenizer={folder}).",
            stop_tokens="Serve with --generation-config naming a folder whose generation_config.json has "
            "eos_token_id {stops}, or send stop_token_ids with each request.",
            sampling_defaults="transformers' generate applies them, and a repetition penalty even when it is greedy. "
            "vLLM's Python class does not once it is given SamplingParams, so set them there. `vllm serve` has them as "
            "its defaults.",
        ),
        needs_avx512=IN_4_BITS,
        forced_tokens=True,
        scheduler=True,
        tokenizer_argument="tokenizer",
        takes_images=True,
        pools=True,
        inside_checks=INSIDE_CHECKS,
        sets_dtype=True,
        reads_gguf=False,
        has_releases=True,
        eager_arguments={"enforce_eager": True},
        way_out_of_unpaired_layers="Try --engine-arg model_impl=transformers.",
        free_gpu_share=settings.FREE_GPU_SHARE,
    )

    read_config = staticmethod(flags.read_config)
    releases = staticmethod(environments.releases)
    _toolchain: toolchain.Toolchain | None = None
    _shortened: tuple[str, int] | None = None
    """The last arguments for which vLLM asked for a shorter context, and that context."""

    @classmethod
    def validate(cls, case: Case) -> None:
        environments.requirement(case.engine)
        super().validate(case)

    def require_ready(self, compiled: bool) -> None:
        if not hardware.gpus():
            return
        case = self._case
        if self._toolchain is None:
            if python := environments.existing_python(case):
                self._toolchain = toolchain.of_interpreter(python, case.engine_env)
            else:
                wanted = environments.requirement(case.engine)
                release, cuda = environments.release_of(wanted), environments.cuda_of(wanted)
                self._toolchain = toolchain.once_installed(release, cuda, case.engine_env)
        if problems := toolchain.problems(self._toolchain, compiled, case.engine_env):
            raise SetupError(" ".join(problems))

    def existing_python(self) -> str | None:
        return environments.existing_python(self._case)

    def python(self) -> str:
        return environments.python_for(self._case, self._say)

    def variables(self, compiled: bool) -> dict[str, str]:
        return settings.environment(compiled, self._config.ranks, bool(hardware.gpus())) | self._case.engine_env

    def environment(self, python: str, variables: dict[str, str]) -> dict[str, str]:
        environment = installing.with_bytecode(python, {**os.environ, **variables})
        if installing.is_own(python):
            # Releases that share a cache evict each other's notes on architectures, which take 10 s to make.
            environment.setdefault("VLLM_CACHE_ROOT", str(Path(python).parents[1] / "cache"))
        return environment

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        return settings.arguments(deployment)

    def identity_of(self, greeting: Greeting) -> EngineIdentity:
        return environments.identity_of(greeting)

    def why_streams_differ(self, deployment: Deployment) -> str | None:
        return streams.why_streams_differ(deployment)

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        """Load it, and again with a shorter context if vLLM asks for that.

        vLLM takes a model's context from more places than its config, and may need more cache for it than we gave.
        A length of our choosing is not its fault.
        """
        if deployment.gpus and deployment.adapters and deployment.dtype == "float32":
            raise EngineFailure("unsupported", "vLLM's LoRA kernels for GPUs need 16 bits. Use --dtype bfloat16.")
        key = cache.digest(self.arguments(deployment), deployment.model.fingerprint)
        if not self._shortened or self._shortened[0] != key:
            try:
                return super().load(deployment, fresh)
            except EngineFailure as failure:
                named = _SHORTER_CONTEXT.search(str(failure))
                if not named or "max_model_len" in deployment.arguments:
                    raise
                self._shortened = key, int(named[1])
        return super().load(replace(deployment, context=self._shortened[1]), fresh)
