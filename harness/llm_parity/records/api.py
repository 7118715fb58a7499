"""Requests to a server's OpenAI routes, and what it answers. The check `api` judges them."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from llm_parity.records.base import Record, stored_only_if_set

Feature = Literal["tools", "streaming", "structured", "sampling"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
"""Each has a scenario of its name."""
Convention = Literal[
    "temperature-last",
    "min-p-first",
    "top-p-first",
    "recent-tokens",
    "generated-tokens",
    "repetition-penalty-last",
    "logit-bias-last",
]
"""The ways in which samplers differ from transformers' by design."""
NEUTRAL: dict[str, Any] = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
"""The sampling parameters that a server may have a default for, each with the value that switches it off."""
BEYOND_OPENAI = ("top_k", "min_p", "repetition_penalty", "min_tokens", "structured_outputs", "stream_interval")
"""Parameters that many servers have, and that OpenAI's API does not."""


class UnwritableError(Exception):
    """The chat template does not show how the model would write a message."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """As JSON, if the server is right."""
    id: str = ""

    @property
    def is_json(self) -> bool:
        try:
            json.loads(self.arguments)
        except (ValueError, RecursionError):
            return False
        return True


@dataclass(frozen=True)
class Message:
    """What the assistant says. On the completions route it has content alone."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()

    def without_ids(self) -> "Message":
        return replace(self, calls=tuple(Call(call.name, call.arguments) for call in self.calls))

    def as_turn(self) -> dict[str, Any]:
        """Return it as a client sends it back. Some templates want ids of nine letters and digits."""
        turn: dict[str, Any] = {"role": "assistant", "content": self.content or None}
        if self.reasoning:
            turn |= {"reasoning": self.reasoning, "reasoning_content": self.reasoning}
        if self.calls:
            turn["tool_calls"] = [
                {
                    "id": call.id or f"call{number:05}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for number, call in enumerate(self.calls)
            ]
        return turn


def chat_in(body: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a request that goes to the chat template."""
    return {name: body[name] for name in ("messages", "tools", "chat_template_kwargs") if body.get(name)}


def next_chat(body: dict[str, Any], message: Message) -> dict[str, Any]:
    """Return the chat that follows a reply: with each call's result, or else with the user's next words."""
    turn = message.as_turn()
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in turn.get("tool_calls", ())]
    return chat_in(body) | {
        "messages": [*body["messages"], turn, *(results or [{"role": "user", "content": "Go on."}])]
    }


class ApiRequest(Record):
    """One thing to ask of the API. It is judged by its own replies alone, so a search may drop any other."""

    feature: Feature | Literal["replay"]
    label: str
    body: dict[str, Any]
    """Without the model's name. With `messages`, it goes to the chat route."""
    adapter: int | None = None
    variants: tuple[dict[str, Any], ...] = ({},)
    """The body is sent once with each of these changes."""
    alone: bool = stored_only_if_set(False)
    """No other request of ours is in the engine meanwhile."""
    forced: tuple[tuple[int, ...], ...] = stored_only_if_set(())
    """Ways to write one reply. Where tokens can be forced, each is tried until the engine decodes one."""
    message: Message | None = stored_only_if_set(None)
    """What the API must return for those tokens. None where it must not let them through."""
    left_out: str | None = stored_only_if_set(None)
    """Why it is not sent."""

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body


@dataclass(frozen=True)
class TokenLogprobs:
    """One generated token, as a reply's log-probabilities have it."""

    text: str
    token: int | None = None
    logprob: float | None = None
    top: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    message: Message
    finish: str | None = None
    token_ids: list[int] | None = None
    logprobs: list[TokenLogprobs] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """A stream's deltas are joined as a client joins them."""

    variant: dict[str, Any] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    prompt_ids: list[int] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    forced: list[int] | None = None
    """The tokens that the engine was made to decode, as far as its grammar let it."""
    forced_after: int | None = None
    """The length of the prompt that they were to follow."""
    refusal: str | None = None
    """The server does not take the request, or gave no answer to its own invalid UTF-8."""
    error: str | None = None
    """It took the request, and failed."""

    @property
    def is_as_forced(self) -> bool:
        return bool(self.choices) and self.forced is not None and self.choices[0].token_ids == self.forced


@dataclass(frozen=True)
class Replies:
    """All that came of one `ApiRequest`."""

    replies: list[Reply] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)
    """Parameters that were left out, since this kind of server may not know them."""
    prompts: list[list[int] | int | str] = field(default_factory=list)
    """What the server makes of the chat, and then of the one that follows its reply: ids, their number, or an error."""
    parsed_by: dict[str, Message] = field(default_factory=dict)
    """Where the reply is not the forced message: what each other parser of the engine reads, by its flag."""


@dataclass(frozen=True)
class SamplerDesign:
    """What a healthy sampler of one kind does otherwise than transformers."""

    conventions: tuple[tuple[Convention, ...], ...] = ()
    """It follows one of these sets."""
    defaults: dict[str, float] = field(default_factory=dict)
    """Those that are built in."""
    has_extras: bool = False
    """It documents the parameters beyond OpenAI's that it is sent."""


@dataclass(frozen=True)
class ApiAnswers:
    replies: list[Replies]
    """For each request, in order."""
    design: SamplerDesign = field(default_factory=SamplerDesign)
    defaults: dict[str, float] | None = None
    """The server's own word on its sampling defaults."""
    parsers: dict[str, str | None] | None = None
    """Its `tool` and `reasoning` parsers, where its command is known."""
