"""Reads --prompts: text with one prompt a line, or JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from llm_parity.errors import InputError, did_you_mean
from llm_parity.records.base import parse
from llm_parity.records.case import Prompt
from llm_parity.system.files import read_text

LIMIT_MB, MOST_PROMPTS = 32, 10_000
_KEYS = ("prompt", "messages", "token_ids")
_MEDIA = {
    "an image": re.compile(r"(input_)?images?(_url|_pil|_embeds)?|multi_modal_data"),
    "sound": re.compile(r"(input_)?audios?(_url)?"),
    "a video": re.compile(r"videos?(_url)?"),
}
_JSON_START = re.compile(r'\s*\{.*"(prompt|messages|token_ids)"\s*:')


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    # Not splitlines: a prompt may hold U+2028 or a form feed.
    lines = [(number, line) for number, line in enumerate(read_text(path, LIMIT_MB).split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no prompts. Write one on each line, or leave --prompts out.")
    if len(lines) > MOST_PROMPTS:
        raise InputError(f"{path} has {len(lines):,} prompts, and the limit is {MOST_PROMPTS:,}. Use a sample of them.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _JSON_START.match(lines[0][1]):
        return tuple(_from_json(line.lstrip("\ufeff"), f"{path}, line {number}") for number, line in lines)
    return tuple(Prompt(prompt=line) for _, line in lines)


def _other_than_text(item: dict[str, Any]) -> str | None:
    """Beside the prompt, or as a part of a message."""
    messages = item["messages"] if isinstance(item.get("messages"), list) else []
    holders = [item, *(message for message in messages if isinstance(message, dict))]
    parts = [part for one in holders if isinstance(one.get("content"), list) for part in one["content"]]
    names = [key for one in (*holders, *parts) if isinstance(one, dict) for key, value in one.items() if value]
    names += [str(part.get("type")) for part in parts if isinstance(part, dict)]
    return next((kind for kind, sign in _MEDIA.items() if any(map(sign.fullmatch, names))), None)


def _from_json(line: str, place: str) -> Prompt:
    try:
        item = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is nested too deeply")
        raise InputError(f"{place} is not valid JSON: {reason}. Write one whole object on each line.") from None
    given = {key: item[key] for key in _KEYS if item.get(key) is not None} if isinstance(item, dict) else {}
    if isinstance(item, dict) and (kind := _other_than_text(item)):
        raise InputError(f"{place} has {kind}, and only text can be checked. Leave out the prompts that are not text.")
    if len(given) != 1:
        hint = "".join(did_you_mean(key.lower(), _KEYS) for key in item) if isinstance(item, dict) and not given else ""
        raise InputError(f"{place} must be an object with exactly one of prompt, messages and token_ids.{hint}")
    if not any(given.values()):
        raise InputError(f"{place} has an empty {next(iter(given))}. Fill it in, or remove the line.")
    if re.search("[\ud800-\udfff]", json.dumps(given, ensure_ascii=False)):
        raise InputError(f"{place} has half of a surrogate pair, which is not text. Remove that escape.")
    prompt = parse(Prompt, given, place)
    if any(not isinstance(message.get("role"), str) or "content" not in message for message in prompt.messages or ()):
        raise InputError(f"{place}: each message needs a role and a content.")
    if any(token < 0 for token in prompt.token_ids or ()):
        raise InputError(f"{place}: token ids cannot be negative.")
    return prompt
