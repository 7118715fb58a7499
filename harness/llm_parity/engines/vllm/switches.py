"""Changes to a case's vLLM that each take one of its compiler's passes or custom operators away."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from llm_parity.engines.serve.switches import Switch, with_arguments
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity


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
    return with_arguments(
        case, compilation_config=config | {"pass_config": config.get("pass_config", {}) | {name: False}}
    )


def _without_operator(name: str, case: Case) -> Case:
    config = _compilation(case)
    others = [operator for operator in config.get("custom_ops", ()) if operator != f"+{name}"]
    return with_arguments(case, compilation_config=config | {"custom_ops": [*others, f"-{name}"]})
