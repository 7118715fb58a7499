"""Whose fault a failure is, and the command to run next."""

import re
from collections.abc import Iterator
from typing import Any

from llm_parity.engines.registry import unchecked_traits_of
from llm_parity.pipeline.planning import naming
from llm_parity.records.case import Case
from llm_parity.records.finding import FAILURES, Finding
from llm_parity.records.report import CaseResult
from llm_parity.reference.case_files import CaseFiles
from llm_parity.report.next_step import repair_command, repair_for

_OF_THE_TOKENIZER = ("tokenisation", "added-token", "chat-template", "bos")
_OF_THE_DEPLOYMENT = ("bases-differ", "adapter-differs", "server-default", "not-finite", "dtype-ruins-model")
_ARGUMENTS_BEHIND = {
    "adapter-ignored": r"target_modules$",
    "weights-not-loaded": r"^load_format$",
    "pooling-misread": r"^pool",
    "image-placeholders": r"^mm_processor_kwargs$",
    **dict.fromkeys(_OF_THE_TOKENIZER, r"^tokenizer(_path)?$"),
}


def with_advice(result: CaseResult, files: CaseFiles) -> CaseResult:
    """The next step stays empty where no command helps, and where it is to bisect, which takes the run folder."""
    case, cause = result.case, result.cause
    findings = result.findings if result.verdict in ("pass", "unsupported") else result.errors
    repair = repair_for(findings, case.trust_remote_code)
    if cause is None or result.verdict not in FAILURES:
        return result.but(next_step=repair or "")
    if cause.is_cause and cause.code == "not-finite":
        finer = case.but(dtype="bfloat16" if case.dtype == "float16" else "float32")
        return result.but(whose="settings", next_step=naming.command_for(finer))
    if repair or (cause.check == "checkpoint" and cause.is_cause):
        return result.but(whose="settings" if cause.code in _OF_THE_DEPLOYMENT else "files", next_step=repair or "")
    if arguments := list(_arguments_behind(cause, case, files)):
        return _of_arguments(result, cause, arguments)
    if "rope" in cause.message.lower() and _misses_new_spelling(result):
        return result.but(whose="files", next_step=repair_command((case.model,)))
    if cause.switch:
        return _with_setting(result, cause.switch, True)
    if cause.code in _OF_THE_TOKENIZER and _has_own_tokenizer(files):
        return _with_setting(result, unchecked_traits_of(case).tokenizer_argument, files.tokenizer.owner.source)
    if cause.is_cause and cause.code in _OF_THE_DEPLOYMENT:
        return result.but(whose="settings")
    has_settings = case.engine_args or case.engine_env or case.launch or unchecked_traits_of(case).is_server
    return result.but(whose="engine-or-settings" if has_settings else "engine")


def _has_own_tokenizer(files: CaseFiles) -> bool:
    """Return whether the reference has an adapter's or an original's, which the engine was not given."""
    return files.tokenizer.owner.source != files.sources.model.source


def _misses_new_spelling(result: CaseResult) -> bool:
    is_old = result.engine.libraries.get("transformers", "").startswith("4.")
    return is_old and any(finding.code == "rope-spelling" for finding in result.findings)


def _arguments_behind(cause: Finding, case: Case, files: CaseFiles) -> Iterator[str]:
    """Yield the user's own arguments that ask for just what went wrong."""
    if cause.code in _OF_THE_TOKENIZER and _has_own_tokenizer(files):
        return
    pattern, keys = _ARGUMENTS_BEHIND.get(cause.code), set(re.findall(r"`([\w.]+)`", cause.message))
    for name, value in case.engine_args.items():
        if (pattern and re.search(pattern, name)) or (cause.code == "config-misread" and keys & {*_keys_in(value)}):
            yield name


def _keys_in(value: Any) -> Iterator[str]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from (key, *_keys_in(inner))


def _of_arguments(result: CaseResult, cause: Finding, names: list[str]) -> CaseResult:
    case = result.case
    own = ", ".join(f"{name}={case.engine_args[name]}" for name in names)
    named = cause.but(message=f"{cause.message} That comes from your argument {own}.")
    rest = {name: value for name, value in case.engine_args.items() if name not in names}
    return result.but(
        whose="settings",
        findings=tuple(named if finding == cause else finding for finding in result.findings),
        next_step=naming.command_for(case.but(engine_args=rest)),
    )


def _with_setting(result: CaseResult, name: str | None, value: object) -> CaseResult:
    """A server's command is the user's to change, and the cause says how."""
    case = result.case
    if name is None or unchecked_traits_of(case).is_server:
        return result.but(whose="settings")
    if case.engine_args.get(name) == value:
        return result.but(whose="engine")
    changed = case.but(engine_args=case.engine_args | {name: value})
    return result.but(whose="settings", next_step=naming.command_for(changed))
