"""Whether two assistant messages are the same. Templates and parsers trim text, but never an argument."""

import json
from dataclasses import replace
from typing import Any

from llm_parity.checks.api.outcome import quoted
from llm_parity.records.api import Choice, Message

_LONGEST_TOKEN = 8


def _typed(value: Any) -> Any:
    """Python takes True for 1. JSON does not, and has one kind of number."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    return list(map(_typed, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def calls_difference(wanted: Message, got: Message) -> str | None:
    if [call.name for call in got.calls] != [call.name for call in wanted.calls]:
        names = f"calls of {quoted([call.name for call in got.calls])}" if got.calls else "no call"
        return f"{names}, and the content {quoted(got.content)}"
    for right, call in zip(wanted.calls, got.calls, strict=True):
        is_same = call.arguments == right.arguments or (
            call.is_json and right.is_json and _typed(json.loads(call.arguments)) == _typed(json.loads(right.arguments))
        )
        if not is_same:
            return f"the arguments {quoted(call.arguments)}, in place of {quoted(right.arguments)}"
    return None


def text_difference(wanted: Message, got: Message) -> str | None:
    if (got.content.strip(), got.reasoning.strip()) == (wanted.content.strip(), wanted.reasoning.strip()):
        return None
    reasoning = f" and the reasoning {quoted(got.reasoning)}" if got.reasoning or wanted.reasoning else ""
    return f"the content {quoted(got.content)}{reasoning}"


def ending_difference(wanted: Message, got: Choice) -> str | None:
    ids = [call.id for call in got.message.calls]
    if not all(ids) or len(set(ids)) < len(ids):
        return f"the call ids {quoted(ids)}, which do not tell the calls apart"
    finish = "tool_calls" if wanted.calls else "stop"
    return None if got.finish == finish else f"the finish reason {quoted(got.finish)}, in place of {finish!r}"


def stream_difference(whole: Choice, joined: Choice, is_chat: bool) -> str | None:
    """Return how a stream's joined deltas differ from the whole reply. Only a chat has parsers, which trim text."""
    wanted, got = (_without_broken_end(choice.message) for choice in (whole, joined))
    if whole.finish == "length" and (wanted.calls or got.calls):
        return None  # A stream has given out part of a call by then, which a whole reply keeps as text.
    lacks_a_token = wanted.content.startswith(got.content) and len(wanted.content) - len(got.content) <= _LONGEST_TOKEN
    if whole.finish == "length" and wanted != whole.message and lacks_a_token:  # One that ends within a character.
        wanted = replace(wanted, content=got.content)
    difference = calls_difference(wanted, got) or text_difference(wanted, got)
    if not is_chat and got.content != wanted.content:
        difference = f"the text {quoted(got.content)}"
    return difference or (None if joined.finish == whole.finish else f"the finish reason {quoted(joined.finish)}")


def _without_broken_end(message: Message) -> Message:
    return Message(message.content.rstrip("\ufffd"), message.reasoning.rstrip("\ufffd"), message.calls)
