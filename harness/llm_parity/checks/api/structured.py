"""A finished reply fits its constraint, and a valid one gets through."""

from collections.abc import Iterator

from llm_parity.checks.api.constraints import NoReferenceError, constraint_of, misfit
from llm_parity.checks.api.outcome import Outcome, Tried, Untried, manner, quoted
from llm_parity.records.api import ApiRequest, Reply
from llm_parity.records.finding import error
from llm_parity.reference.tokenizer import ReferenceTokenizer

_WAY_OUT = "Look at the server's backend for structured outputs."


def judge(request: ApiRequest, replies: list[Reply], tokenizer: ReferenceTokenizer) -> Iterator[Outcome]:
    if (constraint := constraint_of(request.body)) is None:
        return
    for reply in replies:
        for choice in reply.choices:
            message, is_finished = choice.message, choice.finish == "stop" and not request.body.get("stop")
            if message.calls or (message.reasoning.strip() and not message.content.strip()):
                continue  # The constraint is for what follows the reasoning.
            try:
                problem = misfit(*constraint, message.content, is_finished)
            except NoReferenceError as reason:
                yield Untried(str(reason))
                return
            if problem:
                text = f"For {request.label}{manner(reply)}, the API returned {quoted(message.content)}: {problem}."
                yield error("api", "constraint-broken", f"{text} {_WAY_OUT}", request.label)
            elif request.message is None and reply.forced and not reply.is_as_forced:
                yield Tried("invalid replies held back")
            elif is_finished:
                yield Tried("finished replies within their constraint")
    if request.message and replies[0].forced and not any(reply.is_as_forced for reply in replies):
        yield too_narrow(request, replies, tokenizer, quoted(request.message.content), _WAY_OUT)


def too_narrow(
    request: ApiRequest, replies: list[Reply], tokenizer: ReferenceTokenizer, valid: str, way_out: str
) -> Outcome:
    allowed = []
    for reply in replies:
        wanted, got = reply.forced or [], reply.choices[0].token_ids or []
        at = next((at for at, pair in enumerate(zip(wanted, got, strict=False)) if pair[0] != pair[1]), None)
        if at is None or (
            got[at] not in tokenizer.ends and tokenizer.decode(wanted[at:]).startswith(tokenizer.decode([got[at]]))
        ):
            return Untried("the grammar takes the text in other tokens")
        allowed.append((tokenizer.decode(wanted[:at]), tokenizer.decode([wanted[at]])))
    start, refused = max(allowed, key=lambda pair: len(pair[0]))
    text = (
        f"For {request.label}, the grammar rules out the valid reply {valid}: after {quoted(start)}, it does not allow"
    )
    return error("api", "constraint-too-narrow", f"{text} {quoted(refused)}. {way_out}", request.label)
