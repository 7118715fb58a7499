"""Sampling parameters act as their reference says, and the server's defaults are the checkpoint's or neutral."""

import math
from collections.abc import Iterator
from itertools import combinations

from llm_parity.checks.api.outcome import Outcome, Tried, Untried, quoted
from llm_parity.measure.sampler.likelihood import MOST_SURPRISE
from llm_parity.measure.sampler.requests import OFF
from llm_parity.records.api import BEYOND_OPENAI, NEUTRAL, ApiAnswers, ApiRequest, Choice, Replies, Reply
from llm_parity.records.finding import Finding, error, info, listing, warning
from llm_parity.records.sampling import SamplerMeasurement
from llm_parity.reference.tokenizer import ReferenceTokenizer

_BY_DESIGN = {
    "temperature-last": "applies the temperature after top-k, top-p and min-p",
    "min-p-first": "applies min-p before top-k and top-p",
    "top-p-first": "applies top-p to the whole distribution, and not to what top-k leaves",
    "recent-tokens": "takes its penalties over the last 64 tokens, those of the prompt among them",
    "generated-tokens": "leaves the prompt's tokens out of the repetition penalty",
    "repetition-penalty-last": "applies the repetition penalty after the presence and frequency penalties",
    "logit-bias-last": "adds logit_bias after the penalties",
}
_WAY_OUT = "Take it out of the server's command or generation config, or set it in each request."


def published_defaults(api: ApiAnswers, tokenizer: ReferenceTokenizer) -> Iterator[Finding]:
    def is_among(value: float, others: list[float]) -> bool:
        return any(math.isclose(value, other, abs_tol=1e-4) for other in others)

    given, built_in = tokenizer.sampling_defaults, {}
    for name, value in (api.defaults or {}).items():
        if name not in NEUTRAL or is_among(value, [NEUTRAL[name], *given[name]]) or (name == "top_k" and value < 0):
            continue
        if is_among(value, [api.design.defaults.get(name, math.nan)]):
            built_in[name] = value
        else:
            yield _wrong_default(name, f"is {value:g}", tokenizer)
    if built_in:
        yield _built_in(built_in)


def _wrong_default(name: str, claim: str, tokenizer: ReferenceTokenizer) -> Finding:
    given = [value for value in tokenizer.sampling_defaults.get(name, ()) if value]
    own = f"the checkpoint's {given[0]:g}" if given else "the checkpoint's"
    text = f"The server's default {name} {claim}, which is neither {own} nor neutral. {_WAY_OUT}"
    return error("api", "server-default", text, name)


def _built_in(values: dict[str, float]) -> Finding:
    named = listing((f"{name} {value:g}" for name, value in values.items()), len(values))
    text = f"A request without parameters gets this engine's built-in {named}, which the checkpoint does not ask for."
    return warning("api", "server-default", f"{text} Set them in the server's command, or in each request.")


def distribution(
    request: ApiRequest, answer: Replies, measured: SamplerMeasurement, api: ApiAnswers, tokenizer: ReferenceTokenizer
) -> Iterator[Outcome]:
    if measured.why_not:
        yield Untried(measured.why_not)
    elif measured.holds:
        yield Tried("requests with their sampling judged")
        if measured.conventions:
            ways = ", and ".join(_BY_DESIGN[name] for name in measured.conventions)
            yield info("api", "differs-by-design", f"This engine {ways}. transformers does not; both are by design.")
        if measured.built_in:
            yield _built_in(api.design.defaults)
    else:
        stated = {name: value for name, value in request.body.items() if name in OFF and name not in answer.unsent}
        yield _misfit(request.label, stated, measured, api, tokenizer)


def _misfit(
    label: str, stated: dict[str, object], measured: SamplerMeasurement, api: ApiAnswers, tokenizer: ReferenceTokenizer
) -> Finding:
    evidence = f"the {measured.tokens} tokens of {label!r} are far likelier from another distribution"
    if measured.ruled_out:
        token, place = measured.ruled_out
        evidence = f"token {place} of {label!r} is {quoted(tokenizer.decode([token]))}, which the parameters rule out"
    if not measured.acts_as:
        active = listing((f"{name} {value}" for name, value in stated.items() if value != OFF[name]), 9)
        text = (
            f"The sampler does not follow {active or 'its defaults'}: {evidence}. No one parameter accounts for that."
        )
        return error("api", "sampling-parameter", text, label)
    (name, value), *others = measured.acts_as.items()
    also = "".join(f", or else {other} about {guess}" for other, guess in others)
    if name not in stated and not api.defaults:
        return _wrong_default(name, f"is about {value}{also}", tokenizer)
    fault = f"ignores {name}" if value == OFF[name] else f"acts as if {name} were about {value}"
    given = f", which the request sets to {quoted(stated[name], 80)}" if name in stated else ""
    is_optional = name in BEYOND_OPENAI and value == OFF[name] and not api.design.has_extras
    text = f"The server {fault}{given}{also}: {evidence}." + " OpenAI's API does not have it." * is_optional
    return (warning if is_optional else error)("api", "sampling-parameter", text, name)


def several_choices(request: ApiRequest, replies: list[Reply]) -> Iterator[Outcome]:
    wanted = request.body.get("n", 1)
    for reply in replies:
        if len(reply.choices) != wanted:
            text = f"The server ignores n: for {request.label!r} it gave {len(reply.choices)} of {wanted} choices."
            yield error("api", "sampling-parameter", text, "n")
        elif wanted > 1 and any(_are_copies(*pair, request) for pair in combinations(reply.choices, 2)):
            text = f"The choices for n are not drawn apart: two of {request.label!r} are the same unlikely text."
            yield error("api", "sampling-parameter", text, "n")
        elif wanted > 1:
            yield Tried("n")


def _is_unlikely(choice: Choice) -> bool:
    return sum(step.logprob or 0 for step in choice.logprobs) < -MOST_SURPRISE


def _are_copies(first: Choice, second: Choice, request: ApiRequest) -> bool:
    """Only with neutral parameters do the reported log-probabilities tell how unlikely that is."""
    return request.feature == "sampling" and first.message == second.message and _is_unlikely(first)


def seeds(request: ApiRequest, replies: list[Reply]) -> Iterator[Outcome]:
    for one, other in combinations(replies if request.feature == "sampling" and "seed" in request.body else (), 2):
        first, second = one.choices[0], other.choices[0]
        if one.variant != other.variant:
            if _are_copies(first, second, request):
                yield error("api", "sampling-parameter", "Two values of seed give the same unlikely text.", "seed")
        elif first.message == second.message:
            yield from [Tried("seed")] * _is_unlikely(first)
        elif _part_on_equal_logits(first, second):
            text = (
                f"The server ignores seed: for {request.label!r}, it drew {quoted(first.message.content, 60)} and then "
                f"{quoted(second.message.content, 60)}, from equal logits."
            )
            yield error("api", "sampling-parameter", text, "seed")


def _part_on_equal_logits(first: Choice, second: Choice) -> bool:
    """Logits change a little with the batch, and a seed cannot undo that."""
    pairs = zip(first.logprobs, second.logprobs, strict=False)
    parting = next(((a, b) for a, b in pairs if (a.token, a.text) != (b.token, b.text)), None)
    if parting is None:
        return False
    shared = parting[0].top.keys() & parting[1].top.keys()
    return len(shared) > 1 and all(parting[0].top[token] == parting[1].top[token] for token in shared)
