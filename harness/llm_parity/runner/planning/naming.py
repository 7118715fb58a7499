"""What a case is called, how it is stored, and the command that repeats it."""

import json
import os
import shlex
from typing import Any
from urllib.parse import urlsplit

from llm_parity.checkpoints.find import short_name
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.system import secrets


def model_name(case: Case) -> str:
    name = case.name or "+".join(map(short_name, (case.model, *case.adapters)))
    return f"{name}-stand-in-for-{short_name(case.stand_in_for)}" if case.stand_in_for else name


def engine_name(case: Case) -> str:
    """Without a version, so that a case keeps its id from one night to the next."""
    if case.engine_name:
        return case.engine_name
    if case.launch:
        return "launched"
    if "://" in case.engine and not case.engine.lower().startswith("vllm@"):
        return f"server-{urlsplit(case.engine).netloc}"
    return "llama.cpp" if case.engine.lower() == "llama.cpp" else "vllm"


def case_id(case: Case) -> str:
    ranks = f"-tp{case.ranks}" if case.ranks > 1 else ""
    return "/".join((model_name(case), case.format, engine_name(case) + ranks, case.dtype or "auto", case.scenario))


def without_secrets(case: Case) -> Case:
    return case.but(
        engine=secrets.scrub(case.engine),
        engine_args=secrets.redact(case.engine_args),
        engine_env=secrets.redact(case.engine_env),
        launch=case.launch and secrets.redact_command(case.launch),
    )


def with_secrets(case: Case) -> Case:
    """A stored case gets its secrets back from environment variables of the same names."""

    def restored(settings: dict[str, Any]) -> dict[str, Any]:
        found = {key: os.environ.get(key, os.environ.get(key.upper())) for key in settings}
        kept = {key: found[key] if value == secrets.REDACTED else value for key, value in settings.items()}
        return {key: value for key, value in kept.items() if value is not None or settings[key] is None}

    if secrets.REDACTED in (case.launch or ""):
        raise InputError(
            "The stored launch command lacks its key. Run `parity check`, with the key in the environment."
        )
    return case.but(engine_args=restored(case.engine_args), engine_env=restored(case.engine_env))


def command_for(case: Case) -> str:
    defaults = Case(model=case.model)
    words = ["parity", "check", case.model]
    simple = ("revision", "format", "base", "reference", "reference_format", "reference_device", "engine")
    for name in (*simple, "engine_python", "served_model", "launch", "dtype", "scenario", "max_tokens", "timeout"):
        if getattr(case, name) != getattr(defaults, name):
            words += [f"--{name.replace('_', '-')}", str(getattr(case, name))]
    for adapter in case.adapters:
        words += ["--adapter", adapter]
    for key, value in case.engine_args.items():
        words += ["--engine-arg", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    for key, value in case.engine_env.items():
        words += ["--engine-env", f"{key}={value}"]
    words += ["--prompts", case.prompts_file] if case.prompts_file else []
    words += ["--require", ",".join(case.require)] if case.require else []
    words += ["--trust-remote-code"] * case.trust_remote_code + ["--no-install"] * case.no_install
    return shlex.join(words)
