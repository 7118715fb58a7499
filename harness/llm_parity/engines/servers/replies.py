"""Reads a reply of OpenAI's chat or completions route. A whole reply is read as a stream of one chunk."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import httpx2

from llm_parity.engines.servers.dialect import logprobs, number, text_of, token_ids
from llm_parity.records.api import Call, Choice, Message, Reply, TokenLogprobs


def chunks_of(content: bytes, is_stream: bool) -> list[Any]:
    if not is_stream:
        return [json.loads(content)]
    request = httpx2.Request("POST", "http://127.0.0.1")
    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=content, request=request)
    events = httpx2.EventSource(response, max_event_size=None)
    return [json.loads(event.data) for event in events if event.data.strip() not in ("", "[DONE]")]


@dataclass
class _Parts:
    """What has come of one choice so far."""

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, Call] = field(default_factory=dict)
    finish: str | None = None
    token_ids: list[int] | None = None
    logprobs: list[TokenLogprobs] = field(default_factory=list)

    def add(self, choice: dict[str, Any]) -> None:
        delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        self.content.append(text_of(delta.get("content") or ""))
        self.reasoning.append(text_of(delta.get("reasoning") or delta.get("reasoning_content") or ""))
        for place, item in enumerate(delta.get("tool_calls") or ()):
            index = int(item.get("index") or 0) if "delta" in choice else place
            before, function = self.calls.get(index, Call("", "")), item.get("function") or {}
            name, arguments = (text_of(function.get(key) or "") for key in ("name", "arguments"))
            self.calls[index] = Call(
                before.name + name, before.arguments + arguments, text_of(item.get("id") or before.id)
            )
        if (shown := choice.get("token_ids", choice.get("response_token_ids"))) is not None:
            self.token_ids = self.token_ids or []
            self.token_ids += token_ids(shown)
        self.logprobs += _token_logprobs(choice.get("logprobs") or {})
        self.finish = text_of(choice["finish_reason"]) if choice.get("finish_reason") else self.finish

    def joined(self, count: int | None) -> Choice:
        """The log-probabilities give the tokens only if they have all `count` of them."""
        ids = [step.token for step in self.logprobs if step.token is not None]
        ids_if_whole = ids if len(ids) == count else None
        calls = tuple(self.calls[index] for index in sorted(self.calls))
        message = Message("".join(self.content), "".join(self.reasoning), calls)
        return Choice(message, self.finish, ids_if_whole if self.token_ids is None else self.token_ids, self.logprobs)


def reply_in(chunks: list[Any]) -> Reply:
    choices: dict[int, _Parts] = defaultdict(_Parts)
    usage: dict[str, Any] = {}
    prompt = None
    for chunk in chunks:
        if chunk.get("error"):
            return Reply(error=text_of(chunk["error"]))
        usage, prompt = chunk.get("usage") or usage, prompt or chunk.get("prompt_token_ids")
        for choice in chunk.get("choices") or ():
            choices[int(choice.get("index") or 0)].add(choice)
            prompt = prompt or choice.get("prompt_token_ids")
        for index, ids in enumerate((chunk.get("sglext") or {}).get("output_ids") or ()):
            choices[index].token_ids = token_ids(ids)
    if not choices:
        return Reply(error="a reply with no choice")
    counts = [int(usage[name]) if usage.get(name) else None for name in ("prompt_tokens", "completion_tokens")]
    joined = [choices[index].joined(counts[1] if len(choices) == 1 else None) for index in sorted(choices)]
    return Reply({}, joined, token_ids(prompt) if prompt else None, counts[0], counts[1])


def _token_logprobs(reported: dict[str, Any]) -> list[TokenLogprobs]:
    steps = reported.get("content") or []
    for at, name in enumerate(reported.get("tokens") or ()):  # The completions route has a list for each field.
        top = (reported.get("top_logprobs") or [None] * (at + 1))[at] or {}
        rivals = [{"token": other, "logprob": value} for other, value in top.items()]
        steps.append({"token": name, "logprob": top.get(name), "top_logprobs": rivals})
    return [
        TokenLogprobs(
            text_of(step["token"]),
            _id_of(step),
            None if step.get("logprob") is None else number(step["logprob"]),
            logprobs(
                (_id_of(item), item["logprob"]) for item in step.get("top_logprobs") or () if _id_of(item) is not None
            ),
        )
        for step in steps
    ]


def _id_of(step: dict[str, Any]) -> int | None:
    """llama.cpp gives the id beside the text, and vLLM in its place."""
    name = str(step["token"])
    token = int(name.removeprefix("token_id:")) if name.startswith("token_id:") else step.get("id")
    return None if token is None else token_ids([token])[0]
