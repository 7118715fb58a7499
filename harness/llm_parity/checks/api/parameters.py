"""What any request says of its reply, apart from sampling and constraints."""

from collections.abc import Iterator
from typing import Any

from llm_parity.checks.api.outcome import quoted
from llm_parity.records.api import ApiRequest, Choice, Reply
from llm_parity.records.finding import Finding, error

_TO_END_A_CHARACTER = 3


def judge(request: ApiRequest, replies: list[Reply]) -> Iterator[Finding]:
    for reply in replies:
        for choice in reply.choices:
            for name, fault in ignored_by(request.body, choice, reply):
                yield error(
                    "api", "parameter-ignored", f"The server ignores {name}: for {request.label}, {fault}.", name
                )


def ignored_by(body: dict[str, Any], choice: Choice, reply: Reply) -> Iterator[tuple[str, str]]:
    message, wish = choice.message, body.get("tool_choice")
    name = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    count = len(choice.token_ids) if choice.token_ids else (reply.completion_tokens or 0) // len(reply.choices)
    if isinstance(body.get(name), int) and 0 < body[name] < count - _TO_END_A_CHARACTER:
        yield name, f"it gave {count} tokens of at most {body[name]}"
    stops = body.get("stop") or []
    for stop in [] if body.get("include_stop_str_in_output") or body.get("echo") else _listed(stops):
        if stop and isinstance(stop, str) and stop in message.content:
            yield "stop", f"the reply {quoted(message.content)} holds {quoted(stop)}"
    if body.get("logprobs") and (message.content.strip().isascii() and message.content.strip()) and not choice.logprobs:
        yield "logprobs", "the reply has none"
    if body.get("parallel_tool_calls") is False and len(message.calls) > 1:
        yield "parallel_tool_calls", f"it returned {len(message.calls)} calls"
    if wish == "none" and message.calls:
        yield "tool_choice", "it returned a call"
    is_finished = choice.finish in ("stop", "tool_calls") and not stops and (message.content or not message.reasoning)
    if (wish == "required" or isinstance(wish, dict)) and is_finished and not message.calls:
        yield "tool_choice", "it returned no call"
    named = wish.get("function", {}).get("name") if isinstance(wish, dict) else None
    if named and any(call.name != named for call in message.calls):
        yield "tool_choice", "it called another tool"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
