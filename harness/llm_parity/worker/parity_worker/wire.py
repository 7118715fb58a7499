"""Messages as JSON. Each carries the name of its class, so both ends get the same dataclass. Nothing is pickled."""

import json
from typing import Any, Generic, TypeVar

LINE_MARK = b"\x1eparity "
"""Starts each line that the worker sends, since a wrapper script may print to the same pipe."""
_CLASS_KEY = "parity_message"
_CLASSES: dict[str, type] = {}
Result = TypeVar("Result")


class Message:
    """The base of every dataclass that crosses between the harness, the worker and its ranks."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _CLASSES[cls.__name__] = cls


class Call(Message, Generic[Result]):
    """A message that is answered with a `Result`."""


def encode(message: object) -> str:
    return json.dumps(message, default=_fields_of)


def decode(text: str | bytes | bytearray) -> Any:
    return json.loads(text, object_hook=_message_of)


def _fields_of(value: object) -> object:
    return {_CLASS_KEY: type(value).__name__, **vars(value)} if isinstance(value, Message) else str(value)


def _message_of(fields: dict[str, Any]) -> object:
    return _CLASSES[fields.pop(_CLASS_KEY)](**fields) if _CLASS_KEY in fields else fields
