"""Changes to a case's vLLM, the Python class or a server, that each take one thing away."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llm_parity.engines.vllm.serve.command import with_flags
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import secrets

Switch = Callable[[Case], Case | None]
"""It returns None where it does not apply to the case as that is by then."""
_KEPT = ("model", "revision", "host", "port", "dtype", "enforce_eager", "trust_remote_code", "config")
"""The address is the harness's, and the dtype and eager mode have steps of their own."""
_FOR_TOOLS = ("enable_auto_tool_choice", "tool_call_parser")
"""vLLM takes neither without the other."""


def _with(case: Case, **changes: Any) -> Case:
    return with_flags(case, changes) if case.launch else case.but(engine_args=case.engine_args | changes)


def in_eager_mode(case: Case) -> Case:
    case = case.but(workload=case.workload and case.workload.but(compiled=False))
    return _with(case, enforce_eager=True) if case.launch or "enforce_eager" in case.engine_args else case


def of_a_command(case: Case) -> Iterator[tuple[str, Switch]]:
    arguments = case.launch_args or {}
    if not arguments.get("enforce_eager"):  # It goes first, since an eager server starts sooner.
        yield "compiled", in_eager_mode
    if "enable_lora" in arguments:
        yield "--enable-lora", _without_adapters
    if "tool_call_parser" in arguments:
        yield "--tool-call-parser", partial(with_flags, changes=dict.fromkeys(_FOR_TOOLS))
    for name in arguments:
        if name not in (*_KEPT, *_FOR_TOOLS, "enable_lora", "lora_modules") and not secrets.is_secret(name):
            flag = f"no_{name}" if arguments[name] is False else name
            yield f"--{flag.replace('_', '-')}", partial(_without_flag, name)
    if case.dtype != "float32":
        yield f"dtype={case.dtype}", lambda current: _with(current, dtype="float32").but(dtype="float32")


def _without_flag(name: str, case: Case) -> Case | None:
    return with_flags(case, {name: None}) if name in (case.launch_args or {}) else None


def _without_adapters(case: Case) -> Case | None:
    requests = case.workload.requests if case.workload else ()
    if any(request.adapter is not None or request.schedule.beside_adapters for request in requests):
        return None
    return with_flags(case, {name: None for name in case.launch_args or () if "lora" in name})


def of_the_compiler(engine: EngineIdentity) -> Iterator[tuple[str, Switch]]:
    """Yield a switch for each pass and custom operator that the engine had on, by default too."""
    for name in engine.settings.get("compiler_passes", ()):
        yield f"compiler pass {name}", partial(_without_pass, name)
    for name in engine.settings.get("custom_ops", ()):
        yield f"custom operator {name}", partial(_without_operator, name)


def _compilation(case: Case) -> dict[str, Any]:
    given = ((case.launch and case.launch_args) or case.engine_args).get("compilation_config")
    return {"mode": given} if isinstance(given, int) else dict(given or {})


def _without_pass(name: str, case: Case) -> Case:
    config = _compilation(case)
    return _with(case, compilation_config=config | {"pass_config": config.get("pass_config", {}) | {name: False}})


def _without_operator(name: str, case: Case) -> Case:
    config = _compilation(case)
    others = [operator for operator in config.get("custom_ops", ()) if operator != f"+{name}"]
    return _with(case, compilation_config=config | {"custom_ops": [*others, f"-{name}"]})
