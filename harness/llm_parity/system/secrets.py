"""Keeps tokens and keys out of reports and logs."""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"
_NAME = re.compile(r"(^|[_-])(token|api_?key|key|secret|password|passwd|credentials?|auth)$|secret|password", re.I)
_SHAPE = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,})|(?<=://)[^/\s:@\"]+:[^/\s@\"]+(?=@)")
_FLAG = re.compile(r"(?i)((?:--[\w-]*(?:api-key|token|password)[= ]|\b\w*(?:_TOKEN|_KEY|PASSWORD)=))(?!\$)[^\s\"'\\]+")
_given: set[str] = set()


def is_secret(name: str) -> bool:
    return bool(_NAME.search(name))


def redact(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings without their secrets, which `scrub` removes from then on."""
    clean: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            clean[name] = redact(value)
        elif isinstance(value, str) and is_secret(name):
            _given.add(value)
            clean[name] = REDACTED
        else:
            clean[name] = scrub(value) if isinstance(value, str) else value
    return clean


def redact_command(command: str) -> str:
    _given.update(match[0].removeprefix(match[1]) for match in _FLAG.finditer(command))
    return scrub(_FLAG.sub(rf"\1{REDACTED}", command))


def scrub(text: str) -> str:
    known = _given | {value for name, value in os.environ.items() if is_secret(name)}
    # Short values, such as "1" or "true", are switches, and would match ordinary text.
    for value in sorted((value for value in known if len(value) >= 8), key=len, reverse=True):
        text = text.replace(value, REDACTED)
    return _SHAPE.sub(REDACTED, text)
