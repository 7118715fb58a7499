"""What a launch command says of its own deployment."""

from dataclasses import dataclass
from pathlib import Path

from llm_parity.engines.serve import command as serve_command
from llm_parity.engines.servers import command as any_command
from llm_parity.errors import InputError, SetupError
from llm_parity.records.case import Case
from llm_parity.system import secrets

_WITHOUT_HTTP = ("headless", "grpc", "grpc_mode")


@dataclass(frozen=True)
class Served:
    """Each is None or empty where the command does not say, or has a placeholder."""

    model: str | None = None
    revision: str | None = None
    adapters: tuple[str, ...] = ()
    dtype: str | None = None
    takes_tools: bool = True
    """False where the command is known to name no tool parser."""


def with_launch_args(case: Case) -> Case:
    """Return the case with what the engine's own parser reads from its command. This runs the command's interpreter."""
    if not case.launch or (command := serve_command.recognised(case)) is None:
        return case.but(launch_args=None)
    try:
        arguments = serve_command.read(case, command).arguments
    except SetupError as error:
        if "{model}" in case.launch and "{port}" in case.launch:  # It may be meant for the nodes of a cluster.
            return case.but(launch_args=None)
        raise InputError(str(error)) from None
    if flag := next((name for name in _WITHOUT_HTTP if arguments.get(name)), None):
        raise InputError(f"With --{flag.replace('_', '-')}, the command of --launch serves no HTTP. Leave that out.")
    return case.but(launch_args=secrets.redact(arguments))


def served_by(case: Case) -> Served:
    if not case.launch:
        return Served()
    words, arguments = any_command.words_of(case.launch), case.launch_args or {}
    dtype = arguments.get("dtype") or any_command.value_of(words, "--dtype")
    dtype = None if dtype in ("auto", "{dtype}") else dtype
    model = arguments.get("model") or any_command.model_of(words)
    takes_tools = not arguments or "tool_call_parser" in arguments
    if not model or "{model}" in case.launch:
        return Served(dtype=dtype, takes_tools=takes_tools)
    paths = [module["path"] for module in arguments.get("lora_modules") or () if "{adapter}" not in module["path"]]
    adapters = tuple(_located(path, case) for path in paths)
    return Served(_located(model, case), arguments.get("revision"), adapters, dtype, takes_tools)


def _located(source: str, case: Case) -> str:
    path = Path(case.launch_folder or "", source)
    return str(path.absolute()) if path.exists() else source
