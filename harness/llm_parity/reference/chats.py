"""A chat as OpenAI's API has it, put into the form that transformers' templates are written for."""

import contextlib
import json
from typing import Any

_PROBE = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


def render_chat(tokenizer: Any, chat: dict[str, Any]) -> list[int]:
    settings = {"add_generation_prompt": True, **(chat.get("chat_template_kwargs") or {})}
    settings |= {"tools": chat.get("tools"), "tokenize": True, "return_dict": False}
    return list(tokenizer.apply_chat_template(for_template(tokenizer, chat["messages"]), **settings))


def for_template(tokenizer: Any, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    joins = any(isinstance(said.get("content"), list) for said in messages) and not _takes_parts(tokenizer)
    return [_message(said, joins) for said in messages]


def _takes_parts(tokenizer: Any) -> bool:
    try:
        text = tokenizer.apply_chat_template(_PROBE, tokenize=False)
    except Exception:
        return False
    return "Hello" in text and "'text'" not in text


def _message(said: dict[str, Any], joins_parts: bool) -> dict[str, Any]:
    content = said.get("content") or ""
    if joins_parts and isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    calls = {"tool_calls": list(map(_call, said["tool_calls"]))} if said.get("tool_calls") else {}
    return said | {"content": content} | calls


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call for the template.

    The API has a call's arguments as JSON text, and templates take them as an object.
    """
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call
