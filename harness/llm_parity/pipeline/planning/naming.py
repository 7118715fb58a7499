"""What a case is called, how it is stored, and the command that repeats it."""

import json
import os
import re
import shlex
from typing import Any

from llm_parity.checkpoints.find import short_name
from llm_parity.engines.registry import config_of, engine_name
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.system import secrets

_KEY_FLAG = re.compile(rf" '?--(api[-_]key|hf[-_]token)([ =]'?{secrets.REDACTED}'?)+")


def model_name(case: Case) -> str:
    name = case.name or "+".join(map(short_name, (case.model, *case.adapters)))
    return f"{name}-stand-in-for-{short_name(case.stand_in_for)}" if case.stand_in_for else name


def case_id(case: Case) -> str:
    ranks = config_of(case).ranks
    engine = f"{engine_name(case)}-tp{ranks}" if ranks > 1 else engine_name(case)
    return "/".join((model_name(case), case.format, engine, case.dtype or "auto", case.scenario))


def register_secrets(case: Case) -> None:
    """Have the keys in the case's engine options scrubbed from every message from now on."""
    without_secrets(case)


def without_secrets(case: Case) -> Case:
    """Return the case as it may be stored. What is taken out is also registered for scrubbing."""
    return case.but(
        engine=secrets.scrub(case.engine),
        engine_args=secrets.redact(case.engine_args),
        engine_env=secrets.redact_variables(case.engine_env),
        launch=case.launch and secrets.redact_command(case.launch),
    )


def with_secrets(case: Case) -> Case:
    """Give a stored case what was withheld, from environment variables of the same names."""

    def restored(settings: dict[str, Any]) -> dict[str, Any]:
        values = {}
        for name, stored in settings.items():
            from_shell = os.environ.get(name, os.environ.get(name.upper()))
            if secrets.REDACTED not in str(stored):
                values[name] = stored
            elif from_shell is not None:
                values[name] = from_shell
            elif not secrets.is_secret(name):  # A key may not be needed. Anything else may decide the verdict.
                raise InputError(
                    f"The run folder does not keep the value of {name}, which might be a secret. "
                    f"Set the environment variable {name} to it, and try again."
                )
        return values

    if case.launch and case.launch_args:  # On loopback it needs no key, and HF_TOKEN gives access to the hub.
        case = case.but(launch=_KEY_FLAG.sub("", case.launch))
    if secrets.REDACTED in (case.launch or "") or secrets.REDACTED in case.engine:
        raise InputError(
            "The stored launch command or wheel's URL lacks its key. Name the engine again with --engine, "
            "or run `parity check`."
        )
    return case.but(engine_args=restored(case.engine_args), engine_env=restored(case.engine_env))


def setting_words(flag: str, settings: dict[str, Any]) -> list[str]:
    texts = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items())
    return [word for text in texts for word in (flag, text)]


def command_for(case: Case) -> str:
    defaults = Case(model=case.model)
    words = ["parity", "check", case.model]
    simple = ("revision", "format", "base", "reference", "reference_format", "reference_device", "engine")
    for name in (*simple, "engine_python", "served_model", "launch", "dtype", "scenario", "max_tokens", "timeout"):
        if getattr(case, name) != getattr(defaults, name):
            words += [f"--{name.replace('_', '-')}", str(getattr(case, name))]
    for adapter in case.adapters:
        words += ["--adapter", adapter]
    words += setting_words("--engine-arg", case.engine_args) + setting_words("--engine-env", case.engine_env)
    if case.prompts_file:
        words += ["--prompts", case.prompts_file]
    if case.require:
        words += ["--require", ",".join(case.require)]
    if case.trust_remote_code:
        words.append("--trust-remote-code")
    if case.no_install:
        words.append("--no-install")
    return shlex.join(words)
