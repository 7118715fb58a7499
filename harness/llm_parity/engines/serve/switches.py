"""Changes to a case's engine, the Python class or a server, that each take one thing away."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llm_parity.engines.serve.command import with_flags
from llm_parity.records.case import Case
from llm_parity.system import secrets

Switch = Callable[[Case], Case | None]
"""It returns None where it does not apply to the case as that is by then."""
_KEPT = ("model", "revision", "host", "port", "dtype", "device", "trust_remote_code", "config")
"""The address is the harness's, and the dtype and eager mode have steps of their own."""
_FOR_TOOLS = ("enable_auto_tool_choice", "tool_call_parser")
"""vLLM takes neither without the other."""
_FOR_ADAPTERS = ("enable_lora", "lora_modules", "lora_paths")


def with_arguments(case: Case, **changes: Any) -> Case:
    return with_flags(case, changes) if case.launch else case.but(engine_args=case.engine_args | changes)


def in_eager_mode(case: Case, eager: dict[str, Any]) -> Case:
    """`eager` are the engine's arguments for that."""
    case = case.but(workload=case.workload and case.workload.but(compiled=False))
    return with_arguments(case, **eager) if case.launch or eager.keys() & case.engine_args.keys() else case


def of_a_command(case: Case, eager: dict[str, Any], is_compiled: bool) -> Iterator[tuple[str, Switch]]:
    arguments = case.launch_args or {}
    if is_compiled:  # It goes first, since an eager server starts sooner.
        yield "compiled", partial(in_eager_mode, eager=eager)
    if arguments.keys() & {*_FOR_ADAPTERS}:
        yield "--enable-lora", _without_adapters
    if "tool_call_parser" in arguments:
        yield "--tool-call-parser", partial(with_flags, changes=dict.fromkeys(_FOR_TOOLS))
    for name in arguments:
        if name not in (*_KEPT, *eager, *_FOR_TOOLS, *_FOR_ADAPTERS) and not secrets.is_secret(name):
            flag = f"no_{name}" if arguments[name] is False else name
            yield f"--{flag.replace('_', '-')}", partial(_without_flag, name)
    if case.dtype != "float32":
        yield f"dtype={case.dtype}", lambda current: with_arguments(current, dtype="float32").but(dtype="float32")


def _without_flag(name: str, case: Case) -> Case | None:
    return with_flags(case, {name: None}) if name in (case.launch_args or {}) else None


def _without_adapters(case: Case) -> Case | None:
    requests = case.workload.requests if case.workload else ()
    if any(request.adapter is not None or request.schedule.beside_adapters for request in requests):
        return None
    return with_flags(case, {name: None for name in case.launch_args or () if "lora" in name})
