"""Assistant messages for the template to write, and for the API to give back."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llm_parity.errors import InputError
from llm_parity.records.api import ApiRequest, Call, Message, UnwritableError
from llm_parity.workloads.api.material import ApiMaterial, asking, streamed

_PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "share": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "extra": {"type": "object"},
}


def _tool(name: str, description: str, properties: dict[str, Any]) -> dict[str, Any]:
    described = {key: schema | {"description": f"Its {key}."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [_tool("save_note", "Saves a note.", _PROPERTIES), _tool("list_notes", "Lists the notes.", {})]
_WITH_REFERENCE = _tool("save_note", "Saves a note.", {"place": {"$ref": "#/$defs/Place"}})
"""As pydantic writes a nested model."""
_WITH_REFERENCE["function"]["parameters"]["$defs"] = {
    "Place": {"type": "object", "properties": {"town": {"type": "string"}}}
}
_NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}


def call(name: str = "save_note", /, **arguments: Any) -> Call:
    return Call(name, json.dumps(arguments, ensure_ascii=False))


def _calling(**arguments: Any) -> Message:
    return Message(calls=(call(**arguments),))


_THOUGHT = "They want the tide.\nIt is at noon."
_MESSAGES = {
    "a plain call": _calling(text="Oslo", count=3),
    "two calls": Message(calls=(call(text="north"), call(text="south", count=2))),
    "reasoning": Message("High tide is at noon.", _THOUGHT),
    "no arguments": Message(calls=(call("list_notes"),)),
    "text alone": Message("There is nothing to save."),
    "text before a call": Message("I will save that.", calls=(call(text="Oslo"),)),
    "reasoning before a call": Message(reasoning=_THOUGHT, calls=(call(text="noon"),)),
    "numbers and a boolean": _calling(count=-2, share=0.5, flag=False),
    "long integers": _calling(count=2**53 + 1, share=2**53 + 1),
    "nested values": _calling(items=[1, True, "b"], extra={"depth": {"of": [2.5]}}),
    "a null": _calling(extra={"none": None}),
    "digits as a string": _calling(text="42"),
    "null as a string": _calling(text="null"),
    "JSON as a string": _calling(text="[1, {}]"),
    "an empty string": _calling(text="", count=0),
    "markup in a string": _calling(text="<b>1 < 2</b> &amp; more"),
    "quotes in a string": _calling(text='say "hi", it\'s {ok} \\ fine'),
    "whitespace in a string": _calling(text="    if x:\n\treturn  x\n"),
    "other scripts": _calling(text="東京 👩‍🚀 مرحبا"),
}
_FEW = ("a plain call", "two calls", "reasoning")
"""For `standard` on a server that must write them by itself, and may be in production."""
_MOST_OWN_TOOLS, _DEEPEST = 8, 4
_SPARE_TOKENS = 24
_EXAMPLES: dict[str, Any] = {"string": "Oslo", "integer": 3, "number": 0.5, "boolean": True, "null": None}


def requests(material: ApiMaterial, is_brief: bool) -> list[ApiRequest]:
    intervals = (1,) if is_brief or not material.can_force else (1, 3)
    takes_all = material.can_force or not is_brief
    chosen = {label: message for label, message in _MESSAGES.items() if takes_all or label in _FEW}
    built = [request(material, label, message, intervals) for label, message in chosen.items()]
    if takes_all:
        nested = _calling(place={"town": "Oslo"})
        built.append(request(material, "an object under a $ref", nested, intervals, [_WITH_REFERENCE]))
    if material.can_force:
        built += _without_thinking(material, intervals)
    for tools, function in _own_tools(material)[: 2 if is_brief else _MOST_OWN_TOOLS]:
        arguments = example(function.get("parameters") or {"type": "object"})
        message = Message(calls=(call(function["name"], **arguments if isinstance(arguments, dict) else {}),))
        built.append(request(material, f"your tool {function['name']}", message, intervals, tools))
    # A template without tools or reasoning is not a gap, unless those were asked for.
    return [item for item in built if not (is_brief and item.left_out and not item.forced)]


def request(
    material: ApiMaterial, label: str, message: Message, intervals: tuple[int, ...], tools: list[Any] = TOOLS
) -> ApiRequest:
    """The question asks for the very message, for a model that must write it by itself."""
    wishes = [f"Call {item.name} with exactly these arguments: {item.arguments}" for item in message.calls]
    wishes = [f"Say: {message.content}", *wishes] if message.content else wishes
    # A server that has a reasoning parser and no tool parser refuses tools.
    chat = asking("\n".join(wishes)) | ({"tools": tools} if message.calls or not message.reasoning else {})
    try:
        forced = tuple(material.tokenizer.written(chat, message))
    except UnwritableError as reason:
        if not message.reasoning:  # Some models always think first.
            thinking = request(material, label, replace(message, reasoning=_THOUGHT), intervals, tools)
            if thinking.forced:
                return thinking
        return material.request("tools", label, chat, left_out=str(reason))
    return _forcing(material, label, chat, message, forced, intervals)


def _without_thinking(material: ApiMaterial, intervals: tuple[int, ...]) -> list[ApiRequest]:
    """Return a request where the template has that switch."""
    message, tokenizer = _MESSAGES["text alone"], material.tokenizer
    usual = asking(f"Say: {message.content}")
    chat = usual | _NO_THINKING
    with contextlib.suppress(UnwritableError, InputError):
        if tokenizer.encode_chat(**chat) != tokenizer.encode_chat(**usual):
            forced = tuple(tokenizer.written(chat, message))
            return [_forcing(material, "text with enable_thinking false", chat, message, forced, intervals)]
    return []


def _forcing(
    material: ApiMaterial,
    label: str,
    chat: dict[str, Any],
    message: Message,
    forced: tuple[int, ...],
    intervals: tuple[int, ...],
) -> ApiRequest:
    body = chat | {"temperature": 0, "max_tokens": max(material.max_tokens, len(forced) + _SPARE_TOKENS)}
    sending = {"variants": ({}, *map(streamed, intervals)), "alone": not material.can_force}
    return material.request("tools", label, body, forced=(forced,), message=message, **sending)


def _own_tools(material: ApiMaterial) -> list[tuple[list[Any], dict[str, Any]]]:
    """Return each function of the user's, with the tools among which it was offered."""
    found = {
        tool["function"]["name"]: (list(prompt.tools), tool["function"])
        for prompt in material.prompts
        for tool in prompt.tools
        if isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)
    }
    return list(found.values())


def example(schema: Any, depth: int = 0) -> Any:
    """Return a value of the schema's type. A reference to another schema is not followed, and gives None."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return None
    if "const" in schema or schema.get("enum"):
        return schema["const"] if "const" in schema else next(iter(schema["enum"]))
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return example(next(iter(options)), depth + 1)
    kind = next(iter(schema["type"]), None) if isinstance(schema.get("type"), list) else schema.get("type")
    if kind == "array":
        return [item for item in [example(schema.get("items"), depth + 1)] if item is not None]
    if kind == "object":
        return dict(_members(schema.get("properties"), depth))
    return schema.get("minimum", _EXAMPLES.get(str(kind)))


def _members(properties: Any, depth: int) -> Iterator[tuple[str, Any]]:
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        if (value := example(schema, depth + 1)) is not None:
            yield name, value
