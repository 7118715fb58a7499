"""A TOML file that people write. A mistake is refused with its place, and with what was probably meant."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from llm_parity.errors import InputError, did_you_mean
from llm_parity.records.base import require_version
from llm_parity.system.files import read_text, read_toml

Kinds = Mapping[str, type | tuple[type, ...]]
TEXTS = (str, list)
_CALLED = {
    str: "text",
    list: "a list",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a table",
}


class SettingsFile:
    def __init__(self, path: Path, version: int, kinds: Kinds) -> None:
        self.path, self.top = path, read_toml(path)
        if isinstance(self.top.get("version"), int):
            require_version(self.top["version"], version, path)
        self.check(self.top, {"version": int, **kinds}, "")

    def refuse(self, word: str, place: str, problem: str) -> NoReturn:
        pattern = re.compile(rf"^[^#]*(?<![\w-]){re.escape(word)}(?![\w-])")
        lines = read_text(self.path, limit_mb=1).split("\n")
        line = next((f", line {number}" for number, text in enumerate(lines, 1) if word and pattern.match(text)), "")
        raise InputError(f"{self.path}{line}{f', in {place}' if place else ''}: {problem}")

    def check(self, table: dict[str, Any], kinds: Kinds, place: str, required: Iterable[str] = ()) -> None:
        for key, value in table.items():
            if key not in kinds:
                self.refuse(
                    key, place, f"unknown key {key!r}.{did_you_mean(key.lower(), kinds)} Keys: {', '.join(kinds)}."
                )
            kind = kinds[key]
            allowed = kind if isinstance(kind, tuple) else (kind,)
            if type(value) not in allowed:
                self.refuse(key, place, f"{key} must be {' or '.join(_CALLED[one] for one in allowed)}.")
            if allowed == TEXTS and not (value and all(isinstance(item, str) for item in value)):
                self.refuse(key, place, f"{key} must be text, or a list of texts that is not empty.")
        for key in (key for key in required if key not in table):
            self.refuse("", place, f"{key} is missing.")

    def tables(self, name: str, kinds: Kinds, required: Iterable[str] = ()) -> list[tuple[str, dict[str, Any]]]:
        """Each [[name]], with words for its place."""
        found = [(f"[[{name}]] number {number}", table) for number, table in enumerate(self.top.get(name, []), 1)]
        for place, table in found:
            if not isinstance(table, dict):
                self.refuse(name, "", f"write each {name} as a table, under [[{name}]].")
            self.check(table, kinds, place, required)
        return found


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
