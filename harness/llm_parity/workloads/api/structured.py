"""Constraints on a reply, each with replies that it must let through and replies that it must not."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from llm_parity.records.api import ApiRequest, Message, UnwritableError
from llm_parity.workloads.api.material import ApiMaterial, asking

_STEPS = 48


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


@dataclass(frozen=True)
class _Constraint:
    parameters: dict[str, Any]
    question: str
    valid: dict[str, Any]
    """By label. An object has its keys in the schema's order, since grammars fix that by design."""
    invalid: dict[str, Any]


_TRIP = {"city": "Oslo", "days": 3, "sunny": True}
_CONSTRAINTS = {
    "a schema": _Constraint(
        _object(
            ["city", "days", "sunny"],
            city={"type": "string", "enum": ["Oslo", "Lima", "東京"]},
            days={"type": "integer", "minimum": -5, "maximum": 14},
            sunny={"type": "boolean"},
        ),
        "Plan a trip, as JSON.",
        {"the ends of its ranges": {"city": "東京", "days": 14, "sunny": False}, "a negative": _TRIP | {"days": -5}},
        {
            "a number out of range": _TRIP | {"days": 15},
            "a value not listed": _TRIP | {"city": "Rome"},
            "a missing key": {"city": "Oslo", "days": 3},
            "an extra key": _TRIP | {"by": "train"},
            "a wrong type": _TRIP | {"sunny": "yes"},
        },
    ),
    "a nested schema": _Constraint(
        _object(
            ["sizes"],
            sizes={"type": "array", "items": {"type": ["number", "null"]}, "minItems": 1, "maxItems": 3},
            note={"type": "string"},
            by={"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]},
        ),
        "Give some sizes, as JSON.",
        {
            "no optional key": {"sizes": [1]},
            "every kind of value": {"sizes": [-0.5, None, 20], "note": "", "by": {"id": 0}},
            "escapes and other scripts": {"sizes": [0], "note": 'a "b"\n\\ é 👩‍🚀'},
        },
        {"too many items": {"sizes": [1, 2, 3, 4]}, "too few items": {"sizes": []}},
    ),
    "any JSON object": _Constraint(
        {"response_format": {"type": "json_object"}},
        "Describe a cat, as JSON.",
        {"nested values": {"a": [1, {"b": None}]}},
        {"plain text": "A cat."},
    ),
    "a regex": _Constraint(
        {"structured_outputs": {"regex": r"[A-Z]{2,3}-[0-9]{3}(/é)?"}},
        "Make up a number plate.",
        {"its shortest": "AB-123", "its longest": "XYZ-090/é"},
        {"too few digits": "AB-12", "text after it": "AB-123 ok"},
    ),
    "a choice": _Constraint(
        {"structured_outputs": {"choice": ["no", "not sure", "yes (1+1)"]}},
        "Is it raining?",
        {"one that begins another": "no", "the longer one": "not sure", "the last": "yes (1+1)"},
        {"another word": "maybe", "the start of one": "not"},
    ),
}


def requests(material: ApiMaterial, is_brief: bool) -> list[ApiRequest]:
    built, most = [], 1 if is_brief else None
    for name, constraint in list(_CONSTRAINTS.items())[:most]:
        body = _body(material, constraint.question, constraint.parameters)
        if not (material.can_force and is_brief):
            variants = ({},) if is_brief else ({}, {"temperature": 1}, {"temperature": 1, "stream": True})
            built.append(material.request("structured", name, body, variants=variants))
        if material.can_force:
            for values, is_valid in ((constraint.valid, True), (constraint.invalid, False)):
                built += [
                    _forcing(material, f"{name}, with {label}", body, value, is_valid)
                    for label, value in list(values.items())[:most]
                ]
    return built


def _forcing(material: ApiMaterial, label: str, body: dict[str, Any], value: Any, is_valid: bool) -> ApiRequest:
    """A grammar may fix the spaces in JSON, and begin after any reasoning. So a valid reply has several forms."""
    separators = ((", ", ": "), (",", ":"))
    texts = [
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=s) for s in separators
    ]
    forms = []
    for text in texts:
        with contextlib.suppress(UnwritableError):
            forms += [tuple(material.tokenizer.written(body, Message(text)))] if "messages" in body else []
        with contextlib.suppress(UnwritableError):
            forms.append(tuple(material.tokenizer.ended(text)))
    forced = tuple(dict.fromkeys(forms if is_valid else forms[:1]))
    body = body | {"max_tokens": max([body["max_tokens"], *map(len, forced)])}
    return material.request("structured", label, body, forced=forced, message=Message(texts[0]) if is_valid else None)


def of_a_range(material: ApiMaterial, least: int, width: int, offset: int) -> ApiRequest:
    """Return a request that forces a number within or beside a range."""
    number = {"type": "integer", "minimum": least, "maximum": least + width}
    body = _body(material, "Pick a number, as JSON.", _object(["n"], n=number))
    label = f"a range from {least} to {least + width}"
    return _forcing(material, label, body, {"n": least + offset}, 0 <= offset <= width)


def _body(material: ApiMaterial, question: str, constraint: dict[str, Any]) -> dict[str, Any]:
    prompt = asking(question) if material.tokenizer.has_chat_template else {"prompt": f"{question}\n"}
    return prompt | constraint | {"temperature": 0, "max_tokens": max(material.max_tokens, _STEPS)}
