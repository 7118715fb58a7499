"""Measures each request's tokens against its parameters. Where they do not fit, it looks for the one at fault."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pydantic import Field, ValidationError

from llm_parity.measure.sampler.draws import draws_of, generations_of
from llm_parity.measure.sampler.likelihood import Draw, Sampler, fit
from llm_parity.records.api import NEUTRAL, ApiAnswers, ApiRequest
from llm_parity.records.base import Record
from llm_parity.records.sampling import SamplerMeasurement
from llm_parity.reference.models.reference import Reference
from llm_parity.reference.tokenizer import ReferenceTokenizer

OFF = NEUTRAL | {"logit_bias": {}, "min_tokens": 0}
_HARMLESS = {"messages", "prompt", "tools", "chat_template_kwargs", "max_tokens", "max_completion_tokens", "stop", "n"}
_HARMLESS |= {"seed", "stream", "stream_options", "logprobs", "top_logprobs", "user", "metadata", "store", "priority"}
_HARMLESS |= {"parallel_tool_calls", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"}
"""These do not change from what a token is drawn."""
_PENALTIES = (-2, -1, -0.5, 0.25, 0.5, 1, 1.5, 2)
_VALUES: dict[str, tuple[float, ...]] = {
    "temperature": (0, 0.2, 0.4, 0.6, 0.8, 1.25, 1.5, 2, 3),
    "top_k": (1, 2, 3, 5, 10, 20, 40, 50),
    "top_p": (0.95, 0.9, 0.8, 0.7, 0.5, 0.3),
    "min_p": (0.01, 0.05, 0.1, 0.2, 0.3),
    "repetition_penalty": (1.05, 1.1, 1.2, 1.3, 1.5, 2, 3),
    "presence_penalty": _PENALTIES,
    "frequency_penalty": _PENALTIES,
}
_CLEARLY, _AS_LIKELY = 6.0, 4.0
"""Differences of log-likelihood."""


class _Valid(Record):
    temperature: float = Field(default=1, ge=0, lt=math.inf)
    top_k: int = 0
    top_p: float = Field(default=1, gt=0, le=1)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, gt=0, lt=math.inf)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = Field(default_factory=dict)
    min_tokens: int = Field(default=0, ge=0)


def measure_samplers(
    requests: tuple[ApiRequest, ...], api: ApiAnswers, reference: Reference, tokenizer: ReferenceTokenizer, unit: float
) -> dict[int, SamplerMeasurement]:
    """Return a measurement for each request that was answered, and whose sampling is to be judged."""
    measured, groups, searches = {}, {}, {}
    size, has_experts = reference.spec.model.vocab_size, bool(reference.spec.layout and reference.spec.layout.mixtures)
    for number, (request, answer) in enumerate(zip(requests, api.replies, strict=False)):
        if request.feature not in ("sampling", "replay") or not any(reply.choices for reply in answer.replies):
            continue
        body = {name: value for name, value in request.body.items() if name not in answer.unsent}
        generations = generations_of(request, answer, tokenizer, size)
        has_own_logits = all(one.reported and one.reported[0].top for one in generations)
        if why_not := _why_not(body, api, size) or (None if generations else "the server does not show its tokens"):
            measured[number] = SamplerMeasurement(why_not=why_not)
        elif has_experts and not has_own_logits:
            measured[number] = SamplerMeasurement(why_not="the server may have chosen other experts")
        else:
            groups[number], searches[number] = generations, _Search(stated_in(body), api, tokenizer)
    for adapter in {requests[number].adapter for number in groups}:
        own = {number: group for number, group in groups.items() if requests[number].adapter == adapter}
        measured |= {
            number: searches[number].measure(draws) for number, draws in draws_of(own, reference, adapter, unit)
        }
    return measured


def stated_in(body: dict[str, Any]) -> dict[str, Any]:
    return _Valid.model_validate(body).model_dump(exclude_unset=True)


def _why_not(body: dict[str, Any], api: ApiAnswers, size: int) -> str | None:
    unknown = sorted(
        body.keys()
        - OFF.keys()
        - _HARMLESS
        - ({"tool_choice"} if body.get("tool_choice") in ("auto", "none") else set())
    )
    if any(tool.get("function", {}).get("strict") for tool in body.get("tools", ())):
        unknown.append("a strict tool")
    if unknown:
        return f"{unknown[0]} may change from what a token is drawn"
    try:
        is_valid = all(0 <= token < size for token in stated_in((api.defaults or {}) | body).get("logit_bias", ()))
    except ValidationError:
        is_valid = False
    return None if is_valid else "a parameter has a value for which there is no reference"


def healthy_samplers(
    stated: dict[str, Any], api: ApiAnswers, tokenizer: ReferenceTokenizer
) -> Iterator[tuple[Sampler, bool]]:
    """Yield each sampler that a healthy server may be, and whether it has the engine's built-in defaults."""
    unset, given = [name for name in NEUTRAL if name not in stated], tokenizer.sampling_defaults
    mixes = product(*(dict.fromkeys([*given[name][:1], NEUTRAL[name], *given[name]]) for name in unset))
    defaults = [api.defaults] if api.defaults else [dict(zip(unset, mix, strict=True)) for mix in mixes]
    options = [(values, False) for values in defaults]
    options += [(values | api.design.defaults, True) for values in defaults if not api.defaults]
    for (values, is_built_in), conventions in product(options, [(), *api.design.conventions]):
        if not is_built_in or api.design.defaults:
            yield Sampler(OFF | values | stated, conventions, tuple(tokenizer.ends)), is_built_in


@dataclass(frozen=True)
class _Search:
    stated: dict[str, Any]
    api: ApiAnswers
    tokenizer: ReferenceTokenizer

    def measure(self, draws: list[Draw]) -> SamplerMeasurement:
        if not draws:
            return SamplerMeasurement(why_not="no token of the reply could be judged")
        healthy = list(healthy_samplers(self.stated, self.api, self.tokenizer))
        for sampler, is_built_in in healthy:
            if (found := fit(sampler, draws)).holds:
                shown = [
                    name
                    for name in self._active()
                    if fit(sampler.but(**{name: OFF[name]}), draws).log_likelihood < found.log_likelihood - _CLEARLY
                ]
                return SamplerMeasurement(len(draws), "", True, sampler.conventions, is_built_in, tuple(shown))
        own = self.api.design.conventions[0] if len(self.api.design.conventions) == 1 else ()
        sampler = replace(healthy[0][0], conventions=own)
        likely = [name for name in NEUTRAL if name not in self.stated and not self.api.defaults] + self._active()
        acts_as = _explaining(sampler, likely, draws) or _explaining(
            sampler, [n for n in OFF if n not in likely], draws
        )
        first = fit(sampler, draws).ruled_out
        ruled_out = (first.token, len(first.output)) if first else None
        return SamplerMeasurement(len(draws), holds=False, acts_as=acts_as, ruled_out=ruled_out)

    def _active(self) -> list[str]:
        return [name for name, value in self.stated.items() if value != OFF[name]]


def _explaining(sampler: Sampler, names: list[str], draws: list[Draw]) -> dict[str, Any]:
    """Return the changes of one parameter that account for the draws, best first. Being ignored is the usual fault."""
    best: dict[str, tuple[float, Any]] = {}
    for name in names:
        fits = [(fit(sampler.but(**{name: value}), draws), value) for value in (OFF[name], *_VALUES.get(name, ()))]
        scored = [
            (found.log_likelihood + _AS_LIKELY * (value == OFF[name]), value) for found, value in fits if found.holds
        ]
        if scored:
            ties = [pair for pair in scored if pair[0] == max(score for score, _ in scored)]
            best[name] = ties[len(ties) // 2]
    highest = max((score for score, _ in best.values()), default=0)
    ranked = sorted(best.items(), key=lambda item: -item[1][0])
    return {name: value for name, (score, value) in ranked if score > highest - _AS_LIKELY}
