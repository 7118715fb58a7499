"""Whether a text fits the schema, regex or choice of its request."""

import json
from typing import Any

import jsonschema
import referencing
import regex

from llm_parity.checks.api.outcome import quoted

_MOST_SECONDS = 2


class NoReferenceError(Exception):
    """The constraint is not one that can be judged."""


def constraint_of(body: dict[str, Any]) -> tuple[str, Any] | None:
    """Return its kind and its value."""
    form, given = body.get("response_format"), body.get("structured_outputs")
    if isinstance(form, dict) and form.get("type") not in (None, "text"):
        described = form.get("json_schema")
        schema = described.get("schema", {}) if isinstance(described, dict) else form.get("schema", {"type": "object"})
        return ("json" if form["type"] in ("json_schema", "json_object") else str(form["type"])), schema
    kinds = ("json", "regex", "choice", "json_object", "grammar", "structural_tag")
    return next(((kind, given[kind]) for kind in kinds if isinstance(given, dict) and given.get(kind)), None)


def misfit(kind: str, value: Any, text: str, is_finished: bool) -> str | None:
    """Return why the text does not fit. An unfinished one need only be the start of one that does."""
    try:
        if kind in ("json", "json_object"):
            schema = {"type": "object"} if kind == "json_object" else value
            return _json_misfit(json.loads(schema) if isinstance(schema, str) else schema, text, is_finished)
        if kind in ("regex", "choice"):
            pattern = value if kind == "regex" else "|".join(map(regex.escape, value))
            readings = {text, text.strip(), text.rstrip("\ufffd")}  # A reasoning parser leaves the space after its end.
            fits = any(
                regex.fullmatch(pattern, one, partial=not is_finished, timeout=_MOST_SECONDS) for one in readings
            )
            return None if fits else f"it does not match {quoted(value)}"
    except Exception as error:
        raise NoReferenceError(f"its constraint cannot be applied ({type(error).__name__})") from None
    raise NoReferenceError(f"there is no reference for a {kind}")


def _json_misfit(schema: Any, text: str, is_finished: bool) -> str | None:
    if not is_finished:
        is_object = isinstance(schema, dict) and schema.get("type") == "object"
        return "it does not begin an object" if is_object and text.lstrip()[:1] not in ("", "{") else None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error})"
    # With an empty registry, a schema's $ref fetches nothing.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    problem = jsonschema.exceptions.best_match(validator.iter_errors(value))
    return problem and problem.message[:200]
