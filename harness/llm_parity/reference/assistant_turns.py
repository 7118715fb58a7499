"""How the model writes an assistant's message, as its chat template shows it."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llm_parity.errors import describe
from llm_parity.records.api import Message, UnwritableError
from llm_parity.reference.chats import for_template


def written_turn(tokenizer: Any, chat: dict[str, Any], message: Message, ends: list[str]) -> tuple[str, str | None]:
    """Return what follows the prompt, and which of `ends` closes it. Raise UnwritableError where that is not shown."""
    prompt = _rendered(tokenizer, chat, None)
    whole = _rendered(tokenizer, chat, message)
    if not whole.startswith(prompt):
        raise UnwritableError("the template writes a past turn otherwise than it begins a new one")
    rest = whole[len(prompt) :]
    at, end = min(((rest.index(end), end) for end in ends if end in rest), default=(len(rest.rstrip()), None))
    text = rest[:at]
    parts = {"text": [message.content], "reasoning": [message.reasoning], "calls": [c.name for c in message.calls]}
    for name, pieces in parts.items():
        if any(text.count(piece.strip()) < pieces.count(piece) for piece in pieces):
            raise UnwritableError(f"the template does not write the message's {name} in one turn")
    if message.calls and _rendered(tokenizer, chat, replace(message, calls=message.calls[:-1])) == whole:
        raise UnwritableError("the template leaves a call out")
    if message.calls and message.content and text.find(message.content.strip()) > text.find(message.calls[0].name):
        raise UnwritableError("the template moves the text behind the calls")
    if "None" in text and "None" not in str(message) and _writes_json_booleans(tokenizer, chat, message):
        raise UnwritableError("the template writes null as Python does, and all else as JSON")
    for value in (value for call in message.calls for value in _strings(json.loads(call.arguments))):
        if any(f"{quote}{value}{quote}" in text and {quote, "\\", "\n"} & set(value) for quote in "\"'"):
            raise UnwritableError("the template puts a string in quotes without escaping it")
    return text, end


def _rendered(tokenizer: Any, chat: dict[str, Any], message: Message | None) -> str:
    settings = {**(chat.get("chat_template_kwargs") or {}), "tools": chat.get("tools"), "tokenize": False}
    turns = (
        [] if message is None else [message.as_turn() | ({"thinking": message.reasoning} if message.reasoning else {})]
    )
    messages = for_template(tokenizer, [*chat["messages"], *turns])
    settings["add_generation_prompt"] = message is None
    try:
        return str(tokenizer.apply_chat_template(messages, **settings))
    except Exception as error:
        with contextlib.suppress(Exception):  # Some templates take a call's arguments as JSON text.
            as_text = [*messages[:-1], messages[-1] | {"tool_calls": turns[0]["tool_calls"]}]
            return str(tokenizer.apply_chat_template(as_text, **settings))
        raise UnwritableError(f"the template refuses the message ({describe(error, 120)})") from None


def _writes_json_booleans(tokenizer: Any, chat: dict[str, Any], message: Message) -> bool:
    calls = tuple(replace(call, arguments='{"items": [true]}') for call in message.calls)
    return "[true]" in _rendered(tokenizer, chat, replace(message, calls=calls))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
