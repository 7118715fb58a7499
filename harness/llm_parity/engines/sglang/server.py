"""`sglang serve`."""

from dataclasses import replace
from typing import Any

from llm_parity.engines.config import EngineConfig
from llm_parity.engines.serve.command import SGLANG, recognised
from llm_parity.engines.serve.engine import ProbedServerEngine
from llm_parity.engines.servers.command import LOOPBACK
from llm_parity.engines.servers.sglang import Sglang
from llm_parity.engines.sglang import settings
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import hardware
from llm_parity.worker.parity_worker.messages import Greeting


class SglangServerEngine(ProbedServerEngine):
    traits = replace(ProbedServerEngine.traits, eager_arguments=settings.WITHOUT_GRAPHS)
    program, plugin_group, default_host = SGLANG, "sglang.srt.plugins", LOOPBACK

    @staticmethod
    def read_config(arguments: dict[str, Any]) -> EngineConfig:
        is_eager = all(arguments.get(name) == value for name, value in settings.WITHOUT_GRAPHS.items())
        may_have_graphs = bool(hardware.gpus() or arguments.get("enable_torch_compile"))
        return replace(settings.read_config(arguments), compiled=may_have_graphs and not is_eager)

    @staticmethod
    def validate(case: Case) -> None:
        ProbedServerEngine.validate(case)
        if hardware.gpus() and (command := recognised(case)) and command.is_subcommand and len(command.words) == 1:
            raise InputError(
                "With only a model, `sglang serve` chooses its own flags for the GPUs. "
                "Give --launch the command that `sglang serve MODEL --dry-run` prints."
            )

    def identity_of(self, greeting: Greeting) -> EngineIdentity:
        return EngineIdentity(name=Sglang.name, **vars(greeting))

    def api_key(self, arguments: dict[str, Any]) -> str | None:
        return arguments.get("api_key")
