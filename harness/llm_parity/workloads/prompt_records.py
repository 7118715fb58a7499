"""From an entry of a file to a prompt, by the keys of OpenAI, ShareGPT and Alpaca data."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from llm_parity.errors import InputError, did_you_mean
from llm_parity.records.api import BEYOND_OPENAI, NEUTRAL
from llm_parity.records.base import parse
from llm_parity.records.case import Prompt
from llm_parity.records.finding import listing
from llm_parity.records.images import image_part
from llm_parity.system.secrets import is_secret
from llm_parity.workloads.prompt_images import ImageReader, source_in

_OWN_KEYS = ("prompt", "messages", "token_ids")
_CHATS, _IDS = ("messages", "conversations", "conversation"), ("token_ids", "input_ids", "prompt_token_ids")
PROMPT_KEYS = (*_OWN_KEYS, *_CHATS[1:], *_IDS[1:], "instruction", "text", "question", "query", "input")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_OF_A_REQUEST = {*NEUTRAL, *BEYOND_OPENAI, "max_tokens", "max_completion_tokens", "stop", "stream", "n", "seed"}
_OF_A_REQUEST |= {"logit_bias", "logprobs", "response_format", "tool_choice", "parallel_tool_calls", "extra_body"}
_AROUND_A_REQUEST = ("model", "custom_id", "method", "url")
_ABOUT_THE_TEXT = re.compile(r"_token_ids?$")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_MEDIA = {
    "an image that is no part of a message": re.compile(r"images?(_url|_pil|_embeds)?|multi_modal_data"),
    "sound": re.compile(r"(input_)?audios?(_url)?"),
    "a video": re.compile(r"videos?(_url)?"),
}


class Reader:
    """It keeps count of what it took and what it left aside."""

    def __init__(self, folder: Path) -> None:
        self._images = ImageReader(folder)
        self._read: dict[str, None] = {}
        self._unread: dict[str, None] = {}
        self._answers = 0

    def notes(self, name: str) -> tuple[str, ...]:
        notes = []
        if self._unread or self._read.keys() - {*_OWN_KEYS}:
            unread = f" Not used: {listing(self._unread, 12)}." if self._unread else ""
            notes.append(f"The prompts of {name} were read from: {listing(self._read, 12)}.{unread}")
        if self._answers:
            notes.append(
                f"{self._answers} chats of {name} end with the assistant's answer. That was left for the model to give."
            )
        return tuple(notes)

    def prompt(self, entry: Any, place: str) -> Prompt:
        if isinstance(entry, (str, list)):
            entry = {"prompt": entry}
        if not isinstance(entry, dict):
            raise InputError(
                f"{place} is {entry!r:.40}, which is neither a text nor an object. Put quotes around a text."
            )
        record = _lowered(entry)
        if isinstance(record.get("body"), dict):  # A line of OpenAI's batch API.
            record |= _lowered(record.pop("body"))
        if kind := _other_than_text(record):
            raise InputError(
                f"{place} has {kind}. Only text can be checked, and images that are parts of the type image_url."
            )
        before = list(record)
        is_request = {"prompt", "messages"} & {*record} and (_OF_A_REQUEST & {*record} or "body" in _lowered(entry))
        fields = self._fields(record, place)
        if is_request:
            fields["parameters"] = _parameters(record, place)
        self._read |= dict.fromkeys(key for key in before if key not in record)
        self._unread |= dict.fromkeys(record)
        if re.search("[\ud800-\udfff]", json.dumps(fields, ensure_ascii=False, default=str)):
            raise InputError(f"{place} has half of a surrogate pair, which is not text. Remove that escape.")
        prompt = parse(Prompt, fields, place)
        if any(token < 0 for token in prompt.token_ids or ()):
            raise InputError(f"{place}: token ids cannot be negative.")
        return prompt

    def _fields(self, record: dict[str, Any], place: str) -> dict[str, Any]:
        """Return a prompt's fields, and take those that it uses out of `record`."""
        key = _main_key(record, place)
        value = _decoded(record.pop(key), key, place) if key in (*_CHATS, *_IDS) else record.pop(key)
        if not value or (isinstance(value, str) and key != "prompt" and not value.strip()):
            raise InputError(f"{place} has an empty {key}. Fill it in, or remove the line.")
        if key in _IDS or (isinstance(value, list) and all(type(token) is int for token in value)):
            return {"token_ids": value}
        if key == "instruction" and isinstance(value, str) and (more := record.pop("input", "")):
            value = f"{value}\n\n{more}"
        options = {
            name: _decoded(record.pop(name), name, place)
            for name in ("tools", "chat_template_kwargs")
            if record.get(name)
        }
        system, history = record.pop("system", None) or record.pop("system_prompt", None), record.get("history")
        if not isinstance(value, list) and not (options or system or history):
            return {"prompt": value, "documents": _documents(record, place)}
        if not isinstance(value, list):
            value = [
                *_turns(_decoded(record.pop("history", []), "history", place), place),
                {"role": "user", "content": value},
            ]
        return {
            "messages": self._chat([_message(said, place, self._images) for said in value], system, place),
            **options,
        }

    def _chat(self, messages: list[dict[str, Any]], system: Any, place: str) -> list[dict[str, Any]]:
        if system and messages[0]["role"] != "system":
            messages.insert(0, _message({"role": "system", "content": system}, place, self._images))
        elif system and messages[0].get("content") != system:
            raise InputError(f"{place} has the key system, and another system message. Keep one of them.")
        if messages[-1]["role"] == "assistant" and len(messages) > 1:
            self._answers += 1
            return messages[:-1]
        return messages


def _lowered(record: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def _parameters(record: dict[str, Any], place: str) -> dict[str, Any]:
    """Take the rest of a request's body out of `record`. A table has its numbers as text."""
    parameters = {name: record.pop(name) for name in list(record) if name not in _AROUND_A_REQUEST}
    for name in _OF_A_REQUEST & parameters.keys():
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            value = json.loads({"TRUE": "true", "FALSE": "false"}.get(str(parameters[name]).upper(), parameters[name]))
            parameters[name] = value if name != "stop" or isinstance(value, list) else parameters[name]
    if isinstance(parameters.get("extra_body"), dict):  # OpenAI's client merges it into the body.
        parameters |= parameters.pop("extra_body")
    for name in [name for name in parameters if is_secret(str(name)) and not _ABOUT_THE_TEXT.search(str(name))]:
        record[name] = parameters.pop(name)  # A log of requests may have their keys, and a case is stored.
    try:
        return dict(json.loads(json.dumps(parameters, allow_nan=False, default=str)))
    except (ValueError, TypeError):
        raise InputError(f"{place} has a parameter that JSON cannot hold, such as NaN. Fix or remove it.") from None


def _main_key(record: dict[str, Any], place: str) -> str:
    others = [key for key in PROMPT_KEYS if key in record and not (key == "input" and "instruction" in record)]
    keys = [key for key in _OWN_KEYS if key in record] or others
    if len(keys) == 1:
        return keys[0]
    shown_keys = listing(map(repr, record), 12) or "none"
    if keys:
        raise InputError(
            f"{place} has {' and '.join(keys)}, and only one can be the prompt. Its keys are {shown_keys}. Keep one."
        )
    hint = next(filter(None, (did_you_mean(key, _OWN_KEYS) for key in record)), "")
    raise InputError(f"{place} has no prompt. Its keys are {shown_keys}.{hint} Call it prompt, messages or token_ids.")


def _decoded(value: Any, key: str, place: str) -> Any:
    """Parse a value if it is JSON. A table's cell, and ShareGPT's tools, hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{place}: {key} is a text that is not JSON. Write it as JSON.") from None


def _turns(history: Any, place: str) -> list[dict[str, Any]]:
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{place}: history must list pairs of a question and its answer.")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(said: Any, place: str, images: ImageReader) -> dict[str, Any]:
    message = _lowered(said) if isinstance(said, dict) else {}
    if "from" in message and "role" not in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    role, content = str(message.get("role", "")).strip().lower(), message.get("content")
    if role == "function_call":
        return {"role": "assistant", "tool_calls": [_call(_decoded(content, role, place), place)]}
    if not role or not (isinstance(content, (str, list)) or isinstance(message.get("tool_calls"), list)):
        raise InputError(
            f"{place}: each message needs a role and a content. This one has {listing(message) or 'neither'}."
        )
    if isinstance(content, list):
        message["content"] = [_part(part, place, images) for part in content]
    return message | {"role": _ROLES.get(role, role)}


def _call(call: Any, place: str) -> dict[str, Any]:
    if not isinstance(call, dict) or "name" not in call:
        raise InputError(f"{place}: a function_call needs a name.")
    function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}
    return {"id": "call00001", "type": "function", "function": function}


def _part(part: Any, place: str, images: ImageReader) -> dict[str, Any]:
    fields = _lowered(part) if isinstance(part, dict) else {"text": part}
    if _is_image(fields):
        return image_part(images.data_url(source_in(fields), place))
    if not isinstance(fields.get("text"), str):
        raise InputError(
            f"{place} has a part of the type {fields.get('type')!r}, and only text and images can be checked."
        )
    return {"type": "text", "text": fields["text"]}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in _IMAGE_TYPES or bool(part.get("image_url")))


def _documents(record: dict[str, Any], place: str) -> list[str]:
    """Take a reranker's out of `record`."""
    if "documents" not in record:
        return [str(record.pop("document"))] if "document" in record else []
    documents = _decoded(record.pop("documents"), "documents", place)
    if not isinstance(documents, list):
        raise InputError(f"{place}: documents must be a list of texts.")
    return [str(item.get("text", item)) if isinstance(item, dict) else str(item) for item in documents]


def _other_than_text(item: dict[str, Any]) -> str | None:
    """Find an image or the like, beside the prompt, or as a part of a message."""
    lists = (item[key] for key in (*_CHATS, "prompt", "input") if isinstance(item.get(key), list))
    holders = [item, *(message for messages in lists for message in messages if isinstance(message, dict))]
    parts = [part for holder in holders if isinstance(holder.get("content"), list) for part in holder["content"]]
    parts = [part for part in parts if not _is_image(part)]
    names = [
        str(key) for holder in (*holders, *parts) if isinstance(holder, dict) for key, value in holder.items() if value
    ]
    names += [str(part.get("type")) for part in parts if isinstance(part, dict)]
    return next((kind for kind, sign in _MEDIA.items() if any(map(sign.fullmatch, names))), None)
