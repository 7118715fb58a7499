"""A run folder may come from anyone. What it says to run is run only for its owner, or with --trust-run."""

import contextlib
import hashlib
import json
from pathlib import Path

from platformdirs import user_state_path

from llm_parity.engines.registry import wheel_in
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.naming import setting_words, without_secrets
from llm_parity.records.case import DEFAULT_ENGINE, Case
from llm_parity.report.plain_text import one_line

_CHECKPOINTS = {"model", "revision", "adapters", "base", "reference", "trust_remote_code"}
_ENGINE = {"engine", "engine_python", "engine_args", "engine_env", "launch", "launch_folder"}


def _mark_of(stored: Case) -> Path:
    """Return the file that marks a case as this user's.

    It lies with the user, since a run folder could forge one of its own, and a cache may be shared.
    """
    fields = json.dumps(stored.model_dump(mode="json", include=_CHECKPOINTS | _ENGINE), sort_keys=True)
    return user_state_path("llm-parity") / "own-runs" / hashlib.sha256(fields.encode()).hexdigest()


def remember_as_own(case: Case) -> None:
    """Note that this user ran these checkpoints with these engine options."""
    stored = without_secrets(case)
    if _what_would_run(stored):
        with contextlib.suppress(OSError):  # Then repeating it needs the flag.
            mark = _mark_of(stored)
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()


def require_own(stored: Case, engine_is_replaced: bool = False) -> None:
    """Refuse a stored case that can run code or send a key, unless this user has run just that before."""
    used = stored.but(engine=DEFAULT_ENGINE, engine_python=None, launch=None) if engine_is_replaced else stored
    lines = _what_would_run(used)
    if lines and not _mark_of(stored).is_file():
        raise InputError(
            "You have not run this case here before, and its run folder would do this with your rights and your "
            "environment:\n"
            + "".join(f"  - {one_line(line)}\n" for line in lines)
            + "If you trust all of that, give --trust-run."
        )


def _what_would_run(case: Case) -> list[str]:
    lines = []
    if case.launch:
        lines.append(f"run the command: {case.launch}" + (f" in {case.launch_folder}" if case.launch_folder else ""))
    if (wheel := wheel_in(case.engine)) is not None:
        lines.append(f"install and run the wheel: {wheel}")
    elif "://" in case.engine:
        lines.append(f"send requests and PARITY_API_KEY to: {case.engine}")
    if case.engine_python:
        lines.append(f"run the program: {case.engine_python}")
    lines += [f"set the engine's variable: {text}" for text in setting_words("", case.engine_env)[1::2]]
    lines += [f"give the engine the argument: {text}" for text in setting_words("", case.engine_args)[1::2]]
    if case.trust_remote_code:
        checkpoints = filter(None, (case.model, case.base, case.reference, *case.adapters))
        lines.append(f"run the Python code of: {', '.join(checkpoints)}")
    return lines
