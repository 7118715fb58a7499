"""The API returns the message that the model wrote, and makes the right prompt of it in the next turn."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from llm_parity.checks.api.constraints import NoReferenceError, misfit
from llm_parity.checks.api.messages import calls_difference, ending_difference, text_difference
from llm_parity.checks.api.outcome import Outcome, Tried, Untried, manner, quoted
from llm_parity.checks.api.structured import too_narrow
from llm_parity.checks.text import TOOLS_IN_ORDER, with_tools_in_order
from llm_parity.errors import InputError
from llm_parity.records.api import (
    ApiRequest,
    Call,
    Choice,
    Message,
    Replies,
    Reply,
    UnwritableError,
    chat_in,
    next_chat,
)
from llm_parity.records.finding import Finding, error, listing, warning
from llm_parity.reference.tokenizer import ReferenceTokenizer

_MARK = "Goodbye"
_MOST_OBJECTS = 16


@dataclass(frozen=True)
class RoundTrip:
    request: ApiRequest
    answer: Replies
    tokenizer: ReferenceTokenizer
    parsers: dict[str, str | None] | None

    def judge(self, replies: list[Reply]) -> Iterator[Outcome]:
        whole = replies[0].choices[0]
        is_forced = replies[0].is_as_forced
        written = self._text(whole.token_ids) if whole.token_ids else self._text_without_ids(whole)
        wanted = self.request.message if is_forced else self._recognised(written, whole)
        yield from self._prompts(whole.message)
        if not is_forced and replies[0].forced and whole.token_ids:
            yield self._held_back(replies[0])
            return
        if wanted is None:
            yield Untried(_why_not_judged(whole))
            return
        for reply in replies if is_forced else replies[:1]:  # Other streams are held against the whole reply.
            if fault := self._fault(wanted, reply, written):
                yield fault
                return
        if wanted.reasoning and not whole.message.reasoning:
            text = "The API leaves the model's reasoning in the content. Start the server with a reasoning parser."
            yield warning("api", "reasoning-in-content", f"{text}{self._readers(wanted)}")
        yield Tried("forced messages" if is_forced else "messages that the model wrote by itself")

    def _held_back(self, reply: Reply) -> Outcome:
        """Some parsers bring a grammar for the calls. That of a strict tool may rightly ask for more than we gave."""
        message, is_aligned = self.request.message, reply.forced_after == len(reply.prompt_ids or ())
        is_strict = any(tool.get("function", {}).get("strict") for tool in self.request.body.get("tools", ()))
        if is_strict or not (is_aligned and message and message.calls and self._has_valid_arguments(message)):
            return Untried("the engine did not decode the forced tokens")
        way_out = (
            f"The tool parser {(self.parsers or {}).get('tool')!r} brings that grammar, and it is not the template's."
        )
        return too_narrow(self.request, [reply], self.tokenizer, quoted(self._text(reply.forced or [])), way_out)

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens[:-1] if tokens[-1] in self.tokenizer.ends else tokens)

    def _text_without_ids(self, whole: Choice) -> str:
        ends = {self.tokenizer.decode([token]) for token in self.tokenizer.ends}
        return "".join(step.text for step in whole.logprobs if step.text not in ends) or whole.message.content

    def _as_written(self, message: Message) -> str | None:
        try:
            return self._text(self.tokenizer.written(chat_in(self.request.body), message))
        except (UnwritableError, ValueError, RecursionError):
            return None

    def _recognised(self, written: str, whole: Choice) -> Message | None:
        """Return a message with a call or reasoning that the template writes just as the model did."""
        if whole.finish == "length" or self.request.body.get("tool_choice", "auto") != "auto":
            return None
        found = replace(whole.message, content="", calls=tuple(_calls_in(written, self._schemas)))
        candidates = [self.request.message, whole.message if self._has_valid_arguments(whole.message) else None, found]
        fitting = (one for one in candidates if one and (one.calls or one.reasoning))
        return next((one for one in fitting if (self._as_written(one) or _MARK).strip() == written.strip()), None)

    @property
    def _schemas(self) -> dict[str, object]:
        functions = (tool.get("function") for tool in self.request.body.get("tools", ()))
        return {str(one.get("name")): one.get("parameters") or {} for one in functions if isinstance(one, dict)}

    def _has_valid_arguments(self, message: Message) -> bool:
        try:
            return not any(misfit("json", self._schemas[call.name], call.arguments, True) for call in message.calls)
        except (NoReferenceError, KeyError):
            return False

    def _fault(self, wanted: Message, reply: Reply, written: str) -> Finding | None:
        got = reply.choices[0].message
        # Where the template writes both alike, the model has no way to say which it means.
        is_alike = self._has_valid_arguments(got) and self._as_written(replace(wanted, calls=got.calls)) == written
        of_calls = None if is_alike else calls_difference(wanted, got)
        of_text = None if self._keeps_reasoning_in_content(wanted, got) else text_difference(wanted, got)
        if (difference := of_calls or of_text or ending_difference(wanted, reply.choices[0])) is None:
            return None
        is_of_reasoning = (wanted.reasoning or got.reasoning) and (of_text and (got.reasoning or not of_calls))
        kind = "reasoning" if is_of_reasoning else "tool"
        name = (self.parsers or {}).get(kind)
        parser = f"The {kind} parser {name!r}" if name else f"The server's {kind} parser"
        text = f"{parser} misreads {self.request.label}{manner(reply)}.{'' if manner(reply) else self._readers(wanted)}"
        text += f" The model wrote {quoted(written)}, and the API returned {difference}."
        return error("api", "reasoning-misread" if is_of_reasoning else "tool-call-misread", text, self.request.label)

    def _keeps_reasoning_in_content(self, wanted: Message, got: Message) -> bool:
        """A server without a reasoning parser leaves all that comes before the content where it is."""
        if got.reasoning or (self.parsers or {}).get("reasoning"):
            return False
        lead, _, _ = (self._as_written(Message(_MARK, wanted.reasoning)) or "").partition(_MARK)
        readings = (lead, self.tokenizer.decode(self.tokenizer.encode(lead, special=False), skip_special=True))
        return any("".join((one + wanted.content).split()) == "".join(got.content.split()) for one in readings)

    def _readers(self, wanted: Message) -> str:
        flags = [
            flag
            for flag, got in self.answer.parsed_by.items()
            if not calls_difference(wanted, got)
            and (not text_difference(wanted, got) or (wanted.calls and self._keeps_reasoning_in_content(wanted, got)))
        ]
        if not flags:
            return " No parser of this engine reads it." if self.answer.parsed_by else ""
        flags.sort(key=lambda flag: not flag.endswith(_USUAL))
        others = f" Others that do: {listing((flag.split()[-1] for flag in flags[1:]), 3)}." if flags[1:] else ""
        return f" {flags[0]} reads it.{others}"

    def _prompts(self, message: Message) -> Iterator[Outcome]:
        chats = {"the request": chat_in(self.request.body), "the next turn": next_chat(self.request.body, message)}
        for (which, chat), got in zip(chats.items(), self.answer.prompts, strict=False):
            if got == "" or (which == "the next turn" and not self._has_valid_arguments(message)):
                return
            try:
                wanted = self.tokenizer.encode_chat(**chat)
                is_same = self._is_prompt_of(chat, got)
                is_alike = is_same or self._is_prompt_of(with_tools_in_order(chat), got)
            except InputError:
                return
            if not is_same:
                text = f"With {self.request.label}, the server makes another prompt of {which} than transformers: "
                text += f"{self._parting(got, wanted)}."
                if not is_alike:
                    yield error("api", "prompt-differs", text, self.request.label)
                    return
                yield warning("api", "prompt-differs", f"{text} {TOOLS_IN_ORDER}")
            if which == "the next turn":
                yield Tried("next turns")

    def _is_prompt_of(self, chat: dict[str, Any], got: list[int] | int | str) -> bool:
        wanted = self.tokenizer.encode_chat(**chat)
        by_file = self.tokenizer.encode_by_file(self.tokenizer.decode(wanted), special=False) or wanted
        return got in (wanted, by_file, len(wanted), len(by_file))

    def _parting(self, got: list[int] | int | str, wanted: list[int]) -> str:
        if not isinstance(got, list):
            return f"it refuses it ({got})" if isinstance(got, str) else f"{got} tokens in place of {len(wanted)}"
        pairs = enumerate(zip(got, wanted, strict=False))
        at = max(0, next((at for at, (a, b) in pairs if a != b), min(len(got), len(wanted))) - 4)
        served, right = (quoted(self.tokenizer.decode(ids[at : at + 24])) for ids in (got, wanted))
        return f"it has {served}, in place of {right}"


_USUAL = (" hermes", " llama3_json", " pythonic", " qwen3_coder", " deepseek_r1")
"""Many parsers derive from one of these, and read the same."""


def _why_not_judged(whole: Choice) -> str:
    if whole.finish == "length":
        return "tokens could not be forced, and the model did not finish by itself. Raise --max-tokens"
    if whole.token_ids is None and not whole.logprobs and whole.message.calls:
        return "the server does not show what the model wrote"
    return "tokens could not be forced, and the model wrote no call in its template's form"


def _calls_in(written: str, names: dict[str, object]) -> Iterator[Call]:
    """Yield the calls that a text has as JSON objects."""
    for start in list(re.finditer(r'\{\s*"name"', written))[:_MOST_OBJECTS]:
        with contextlib.suppress(ValueError, RecursionError, TypeError):
            found = json.JSONDecoder().raw_decode(written, start.start())[0]
            arguments = found.get("arguments", found.get("parameters"))
            if found["name"] in names and isinstance(arguments, dict):
                yield Call(found["name"], json.dumps(arguments, ensure_ascii=False))
