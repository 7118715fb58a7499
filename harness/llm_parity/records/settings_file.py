"""A TOML file that people write. A mistake is refused with its place, and with what was probably meant."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from llm_parity.errors import InputError, choose, did_you_mean
from llm_parity.records.base import require_version
from llm_parity.system.files import read_text, read_toml

_PROBLEMS = {
    "missing": "{key} is missing.",
    "string_type": "{key} must be text.",
    "list_type": "{key} must be a list.",
    "dict_type": "{key} must be a table.",
    "bool_type": "{key} must be true or false.",
    "int_type": "{key} must be a whole number.",
    "float_type": "{key} must be a number.",
    "too_short": "{key} must not be empty.",
    "model_type": "write each {key} as a table, under [[{key}]].",
}
Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Texts = Annotated[OneOrMore[str], Field(min_length=1)]


def mistake(problem: str, word: str = "") -> PydanticCustomError:
    """Return an error for a validator to raise. The line is found by `word`."""
    return PydanticCustomError("mistake", "{problem}", {"problem": problem, "word": word})


def one_of(kind: str, choices: Iterable[str]) -> AfterValidator:
    def validate(name: str) -> str:
        try:
            return choose(kind, name, choices)
        except InputError as error:
            raise mistake(str(error), name) from None

    return AfterValidator(validate)


class Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                near = did_you_mean(key.lower(), cls.model_fields)
                raise mistake(f"unknown key {key!r}.{near} Keys: {', '.join(cls.model_fields)}.", key)
        return table

    def given(self) -> dict[str, Any]:
        """Return the keys that the file sets."""
        return self.model_dump(exclude_unset=True)


AnyTable = TypeVar("AnyTable", bound=Table)


def read(path: Path, kind: type[AnyTable], version: int) -> AnyTable:
    top = read_toml(path)
    if isinstance(top.get("version"), int):
        require_version(top["version"], version, path)
    try:
        return kind.model_validate(top)
    except ValidationError as error:
        _refuse_invalid(path, top, error.errors()[0])


def _refuse_invalid(path: Path, top: dict[str, Any], error: ErrorDetails) -> NoReturn:
    steps, place = error["loc"], ""
    key = next((step for step in reversed(steps) if isinstance(step, str)), "")
    if len(steps) > 1 and isinstance(index := steps[1], int):
        items = top[str(steps[0])]
        is_table = isinstance(items, list) and isinstance(items[index], dict)
        place = f"[[{steps[0]}]] number {index + 1}" if is_table else str(steps[0])
    if error["type"] == "mistake":
        refuse(path, error["msg"], error["ctx"]["word"], place)
    problem = _PROBLEMS[error["type"]].format(key=key) if error["type"] in _PROBLEMS else f"{key}: {error['msg']}."
    refuse(path, problem, "" if error["type"] == "missing" else key, place)


def refuse(path: Path, problem: str, word: str = "", place: str = "") -> NoReturn:
    pattern = re.compile(rf"^[^#]*(?<![\w-]){re.escape(word)}(?![\w-])")
    lines = read_text(path, limit_mb=1).split("\n")
    line = next((f", line {number}" for number, text in enumerate(lines, 1) if word and pattern.match(text)), "")
    raise InputError(f"{path}{line}{f', in {place}' if place else ''}: {problem}") from None
