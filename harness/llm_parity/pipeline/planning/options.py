"""The options of `parity check`, as the command line, Python, pytest and matrices all give them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from llm_parity.errors import InputError
from llm_parity.records.case import DEFAULT_ENGINE

Location = str | PathLike[str]
Names = str | Iterable[str]
Settings = Mapping[str, Any] | Iterable[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    revision: str | None = None
    trust_remote_code: bool = False
    format: Names = "as-is"
    adapter: Location | Iterable[Location] = ()
    base: Location | None = None
    reference: Location | None = None
    reference_format: str | None = None
    reference_device: str | None = None
    engine: str = DEFAULT_ENGINE
    engine_python: Location | None = None
    engine_arg: Settings = ()
    engine_env: Settings = ()
    served_model: str | None = None
    launch: str | None = None
    dtype: Names | None = None
    scenario: Names | None = None
    prompts: Location | Iterable[str] | None = None
    max_tokens: int = 32
    require: Names = ()
    no_install: bool = False
    timeout: float = 900


def names(value: Names) -> list[str]:
    parts = [part.strip() for item in ([value] if isinstance(value, str) else value) for part in item.split(",")]
    return list(dict.fromkeys(filter(None, parts)))


def locations(value: Location | Iterable[Location]) -> list[str]:
    return [fspath(item) for item in ([value] if isinstance(value, (str, PathLike)) else value)]


def pairs(value: Settings, option: str) -> dict[str, str]:
    items = [value] if isinstance(value, str) else list(value)
    for number, item in enumerate(items, 1):
        if not item.partition("=")[0].strip() or "=" not in item:
            # The value is not repeated: it may be a key.
            raise InputError(f"{option} takes KEY=VALUE, and number {number} is not in that form.")
    return {key.strip(): text for key, _, text in (item.partition("=") for item in items)}


def engine_arguments(value: Settings, option: str = "--engine-arg") -> dict[str, Any]:
    """Parse --engine-arg. Values are JSON where they can be, and names may be spelt as flags."""
    arguments = value if isinstance(value, Mapping) else {k: _typed(v) for k, v in pairs(value, option).items()}
    plain = {key: fspath(item) if isinstance(item, PathLike) else item for key, item in arguments.items()}
    return {key.lstrip("-").replace("-", "_"): item for key, item in plain.items()}


def engine_environment(value: Settings, option: str = "--engine-env") -> dict[str, str]:
    return {k: str(v) for k, v in value.items()} if isinstance(value, Mapping) else pairs(value, option)


def _typed(text: str) -> Any:
    try:
        return json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    except ValueError:
        return text
