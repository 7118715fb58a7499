"""A stream's deltas join to the reply that is not streamed."""

from collections.abc import Iterator

from llm_parity.checks.api.messages import stream_difference
from llm_parity.checks.api.outcome import Outcome, Tried, Untried, manner, quoted
from llm_parity.records.api import ApiRequest, Choice, Reply
from llm_parity.records.finding import error
from llm_parity.reference.tokenizer import ReferenceTokenizer

_LEAST_ROUNDS = 3


def judge(request: ApiRequest, replies: list[Reply], tokenizer: ReferenceTokenizer) -> Iterator[Outcome]:
    wholes = [reply for reply in replies if not reply.variant.get("stream")]
    streams = [reply for reply in replies if reply.variant.get("stream")]
    if not wholes or not streams or request.feature == "structured":
        return
    whole = wholes[0].choices[0]
    is_steady = len(wholes) >= _LEAST_ROUNDS and _all_alike(wholes)
    for reply in streams:
        joined = reply.choices[0]
        has_same_tokens = (reply.forced and wholes[0].is_as_forced) or (
            whole.token_ids and joined.token_ids == whole.token_ids
        )
        difference = stream_difference(whole, joined, request.is_chat)
        if not difference:
            yield Tried("streams")
            yield from _hard_parts(request, whole, tokenizer)
        elif has_same_tokens or (is_steady and _all_alike([one for one in streams if one.variant == reply.variant])):
            text = (
                f"For {request.label}{manner(reply)}, the deltas join to {difference}. The reply that is not streamed"
            )
            text += f" has {_shown(whole)}. Until the server is fixed, do not stream."
            yield error("api", "stream-differs", text, request.label)
        else:
            yield Untried("the server chose other tokens each time")


def _all_alike(replies: list[Reply]) -> bool:
    return len({(reply.choices[0].message.without_ids(), reply.choices[0].finish) for reply in replies}) == 1


def _shown(choice: Choice) -> str:
    parts = {
        "reasoning": choice.message.reasoning,
        "calls": [(call.name, call.arguments) for call in choice.message.calls],
    }
    more = "".join(f", the {name} {quoted(value)}" for name, value in parts.items() if value)
    return f"{quoted(choice.message.content)}{more}, and ends by {quoted(choice.finish)}"


def _hard_parts(request: ApiRequest, whole: Choice, tokenizer: ReferenceTokenizer) -> Iterator[Tried]:
    tokens = whole.token_ids or tokenizer.encode(whole.message.content, special=False)
    if any("\ufffd" in tokenizer.decode([token]) for token in tokens):
        yield Tried("streams with a character split between tokens")
    if request.body.get("stop") and whole.finish == "stop" and not set(tokens[-1:]) & set(tokenizer.ends):
        yield Tried("streams that ended at a stop string")
