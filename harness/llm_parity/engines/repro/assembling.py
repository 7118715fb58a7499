"""Writes repro.py: a case's data, a few statements that run it, and the definitions from `parts` that those use.

Data goes in by `repr` alone, so nothing from a checkpoint or a prompt can become code.
"""

import os
import re

from llm_parity.engines.protocol import Deployment
from llm_parity.engines.repro.bundling import Bundle
from llm_parity.engines.repro.protocol import ReproCase
from llm_parity.engines.repro.statements import Statements
from llm_parity.records.case import Case
from llm_parity.system import secrets

PARTS = f"{__package__}.parts.names"
_REACHES_THE_ENGINE = re.compile(r"PYTHONPATH|LD_PRELOAD|(VLLM|SGLANG)_\w+")
_HEAD = '''"""Shows an engine's fault. Exits 1 while it is there, 0 once it is fixed, and 125 where it cannot tell."""

from __future__ import annotations'''


def assembled(repro: ReproCase, statements: Statements, variables: dict[str, str]) -> str:
    """Return the script. `variables` are those that the harness gave the engine."""
    return script_of((PARTS, *statements.parts), repro.case, variables, statements.data(), statements.main())


def script_of(
    parts: tuple[str, ...], case: Case, variables: dict[str, str], lines: list[str], statements: list[str]
) -> str:
    """Return a script whose data and statements use the names of the modules `parts`."""
    bundle, data = Bundle(*parts), "\n".join(lines)
    start, main = _as_main([_start_statement(case, variables)]), _as_main(statements)
    sections = [bundle.needed_by(start), start, bundle.needed_by(f"{data}\n{main}"), data, main]
    return f"{_HEAD}\n\n" + "\n\n\n".join(sections) + "\n"


def engine_quantises(deployment: Deployment) -> bool:
    """The script has no model of what an engine quantises to FP8 by itself."""
    config, model = deployment.config, deployment.model
    return bool(config.inflight_scheme(model) or config.quantised_kv_dtype or (model.declared and model.declared.cache))


def _start_statement(case: Case, needed: dict[str, str]) -> str:
    inherited = {name: value for name, value in os.environ.items() if _REACHES_THE_ENGINE.fullmatch(name)}
    variables = secrets.redact_variables(inherited | needed | case.engine_env)
    shown = {name: value for name, value in variables.items() if secrets.REDACTED not in value}
    to_be_set = [name for name in variables if name not in shown and not secrets.is_secret(name)]
    return f"start_with({shown!r}, withheld={to_be_set!r})"


def _as_main(statements: list[str]) -> str:
    return "\n    ".join(['if __name__ == "__main__":', *statements])
