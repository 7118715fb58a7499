"""Writes repro.py for a server: it starts the smallest command, and sends the smallest requests."""

import sys
from typing import Any

from llm_parity.engines.protocol import Deployment
from llm_parity.engines.repro.assembling import assembled, engine_quantises
from llm_parity.engines.repro.protocol import NumericFault, ReproCase, TextFault
from llm_parity.engines.repro.statements import Statements
from llm_parity.engines.serve.command import read, recognised, with_flags
from llm_parity.engines.servers.command import LOOPBACK
from llm_parity.engines.servers.process import ON_LOOPBACK, QUIET
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import secrets


class ServerReproWriter:
    def __init__(self, engine: EngineIdentity, statements: "type[ServerStatements]") -> None:
        self._settings, self._statements = engine.settings, statements

    def script(self, repro: ReproCase) -> str | None:
        if (repro.case.launch and not repro.case.launch_args) or (
            isinstance(repro.fault, NumericFault) and engine_quantises(repro.deployment)
        ):
            return None
        variables = QUIET | ON_LOOPBACK if repro.case.launch else {}
        return assembled(repro, self._statements(repro, self._settings), variables)

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        return {}

    def python(self, case: Case) -> str | None:
        """The server runs in its own environment, so the script needs only torch and transformers."""
        return sys.executable


class ServerStatements(Statements):
    sending = ""
    """More arguments of `send`."""

    def __init__(self, repro: ReproCase, settings: dict[str, Any]) -> None:
        super().__init__(repro, {})
        base = str(settings.get("served_base", settings.get("served_model")))
        adapters = settings.get("served_adapters") or [settings.get("served_model")] * self._adapter_count
        self._models = dict([(None, base), *enumerate(map(str, adapters))])
        self._others = list(map(str, settings.get("other_adapters", ())))

    def _engine_data(self) -> str:
        case = self._repro.case
        return f"COMMAND = {standalone_command(case)!r}" if case.launch else f"URL = {case.engine!r}"

    def _runner(self) -> list[str]:
        options = f"models=models, others={self._others!r}, keep_cache={self._workload.warm_cache!r}"
        return [f"models = {self._models!r}", f"run = partial(send, {options}{self.sending})"]

    def _starting(self) -> list[str]:
        case = self._repro.case
        if not case.launch:
            return ["llm = Server(URL)"]
        values = {"model": self._served, "dtype": repr(self._dtype), "adapter": "adapters[0]"}
        placeholders = "".join(f", {name}={value}" for name, value in values.items() if f"{{{name}}}" in case.launch)
        # The smallest command may serve the model under another name than the first did.
        return [
            f"llm = serve(COMMAND, {case.launch_folder!r}{placeholders})",
            "served_names = [card['id'] for card in llm.call('/v1/models')['data']]",
            "models[None] = models[None] if models[None] in served_names else served_names[0]",
        ]

    def _judging_text(self, fault: TextFault) -> list[str]:
        return [
            f"tokenizer = AutoTokenizer.from_pretrained({fault.tokenizer!r})",
            f"texts = {fault.texts!r}",
            f"chats = {[chat for chat in fault.chats if 'tools' not in chat]!r}",
            "faults = served_text_faults(llm, models.get(0, models[None]), tokenizer, texts, chats)",
        ]


def standalone_command(case: Case) -> list[str]:
    """Return its words, with the config file's as flags, and with no key."""
    case = with_flags(case, {name: None for name in case.launch_args or () if name == "uds" or name.startswith("ssl_")})
    command = recognised(case)
    assert command is not None
    if command.is_subcommand and not read(case, command).has_command:
        command = command.as_module()
    words = [*command.program, *command.words, "--host", LOOPBACK, "--port", "{port}"]
    return secrets.redact({"words": words})["words"]
