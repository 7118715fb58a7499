"""`vllm serve`."""

import os
from dataclasses import replace
from typing import Any

from llm_parity.engines.config import EngineConfig, positive
from llm_parity.engines.protocol import Deployment
from llm_parity.engines.serve.command import VLLM
from llm_parity.engines.serve.engine import ProbedServerEngine
from llm_parity.engines.servers.vllm_serve import VllmServe
from llm_parity.engines.vllm import environments, flags, streams
from llm_parity.records.report import EngineIdentity
from llm_parity.worker.parity_worker.messages import Greeting


class VllmServerEngine(ProbedServerEngine):
    traits = replace(ProbedServerEngine.traits, eager_arguments={"enforce_eager": True})
    program, plugin_group = VLLM, "vllm.general_plugins"

    @staticmethod
    def read_config(arguments: dict[str, Any]) -> EngineConfig:
        step_tokens = positive(arguments.get("max_num_batched_tokens"))
        return replace(
            flags.read_config(arguments), compiled=not arguments.get("enforce_eager"), step_tokens=step_tokens
        )

    def identity_of(self, greeting: Greeting) -> EngineIdentity:
        return environments.identity_of(greeting).but(name=VllmServe.name)

    def api_key(self, arguments: dict[str, Any]) -> str | None:
        return next(iter(arguments.get("api_key") or ()), None) or (os.environ | self._case.engine_env).get(
            "VLLM_API_KEY"
        )

    def why_streams_differ(self, deployment: Deployment) -> str | None:
        return streams.why_streams_differ(deployment)
