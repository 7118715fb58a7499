"""How well some sampling parameters account for the tokens that an engine drew. transformers' processors apply them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

MOST_SURPRISE = 18.0
"""In nats. By Markov's inequality, a healthy sampler favours a rival so much in one request of four million."""
_POWERS, _HEADS, _TOPS = (0.25, 0.5, 0.7, 1.4, 2.0, 4.0), (0.5, 0.8, 0.9), (2, 5, 10, 20, 50)
"""The rival samplers: flatter or sharper ones, and ones that keep only the head of the distribution."""
_DOUBT = 3.0
"""In nats. It is rare that rounding carries a token over the edge of a cut."""
_RECENT = 64
_GREEDY, _A_HAIR = 1e-5, 1e-3


@dataclass(frozen=True)
class Draw:
    """One token, and what it was drawn from."""

    token: int
    prompt: list[int]
    output: list[int]
    """The reply's tokens before it."""
    logits: torch.Tensor
    slack: torch.Tensor
    """By how much each of the engine's own logits may differ, apart from a shift of them all."""
    shift: float
    """How large that shift may be. It counts for the repetition penalty alone."""


@dataclass(frozen=True)
class Sampler:
    settings: dict[str, Any]
    conventions: tuple[str, ...] = ()
    ends: tuple[int, ...] = ()
    """The tokens that `min_tokens` holds back."""

    @property
    def is_greedy(self) -> bool:
        return bool(self.settings["temperature"] < _GREEDY)

    def _penalised(self, draw: Draw, logits: torch.Tensor) -> torch.Tensor:
        steps: list[Callable[[Draw, Any], Any]] = [self._with_repetition_penalty, self._with_additive_penalties]
        if "repetition-penalty-last" in self.conventions:
            steps.reverse()
        steps.insert(len(steps) if "logit-bias-last" in self.conventions else 0, self._with_logit_bias)
        scores = logits[None].clone()
        for step in steps:
            scores = step(draw, scores)
        if (least := self.settings.get("min_tokens")) and self.ends:
            scores = MinNewTokensLengthLogitsProcessor(0, least, [*self.ends])(_ids(draw.output), scores)
        return scores[0]

    def _with_logit_bias(self, _: Draw, scores: Any) -> Any:
        for token, bias in self.settings.get("logit_bias", {}).items():
            scores[0, int(token)] += bias
        return scores

    def _with_repetition_penalty(self, draw: Draw, scores: Any) -> Any:
        seen = self._penalised_tokens(draw, with_prompt="generated-tokens" not in self.conventions)
        penalty = float(self.settings["repetition_penalty"])
        return RepetitionPenaltyLogitsProcessor(penalty)(_ids(seen), scores) if seen and penalty != 1 else scores

    def _with_additive_penalties(self, draw: Draw, scores: Any) -> Any:
        """As OpenAI's API documents them. transformers has neither."""
        for token, count in Counter(self._penalised_tokens(draw, with_prompt=False)).items():
            scores[0, token] -= self.settings["presence_penalty"] + count * self.settings["frequency_penalty"]
        return scores

    def _penalised_tokens(self, draw: Draw, with_prompt: bool) -> list[int]:
        if "recent-tokens" in self.conventions:
            return [*draw.prompt, *draw.output][-_RECENT:]
        return [*draw.prompt, *draw.output] if with_prompt else draw.output

    def _warpers(self) -> list[Any]:
        temperature, top_k, top_p, min_p = (self.settings[name] for name in ("temperature", "top_k", "top_p", "min_p"))
        cuts: list[Any] = [TopKLogitsWarper(int(top_k))] if top_k > 0 else []
        if top_p < 1:
            cuts.insert(0 if "top-p-first" in self.conventions else len(cuts), TopPLogitsWarper(top_p))
        if min_p > 0:
            cuts.insert(0 if "min-p-first" in self.conventions else len(cuts), MinPLogitsWarper(min_p))
        tempering = TemperatureLogitsWarper(float(temperature))
        return [*cuts, tempering] if "temperature-last" in self.conventions else [tempering, *cuts]

    def _warped(self, scores: torch.Tensor) -> torch.Tensor:
        for warper in [] if self.is_greedy else self._warpers():
            scores = warper(None, scores[None])[0]
        return scores

    def but(self, **settings: Any) -> "Sampler":
        return replace(self, settings=self.settings | settings)

    def scores(self, draw: Draw) -> torch.Tensor:
        return self._warped(self._penalised(draw, draw.logits))

    def scores_in_doubt(self, draw: Draw) -> torch.Tensor:
        """Return the scores within rounding that most favour the drawn token."""
        return self.but(top_k=0)._warped(self._most_favourable(draw))

    def _most_favourable(self, draw: Draw) -> torch.Tensor:
        """Put as little as can be above the token, and as much as can be below it. Top-k is applied already."""
        slack, penalty = draw.slack.clone(), self.settings["repetition_penalty"]
        slack[[*draw.prompt, *draw.output]] += draw.shift * abs(penalty - 1) * max(1, 1 / penalty)
        low, high = (self._penalised(draw, logits) for logits in (draw.logits - slack, draw.logits + slack))
        own = high[draw.token]
        scores = torch.where(low > own, low, high.clamp_max(own - _A_HAIR))
        scores[draw.token] = own
        if 0 < (top_k := self.settings["top_k"]) < len(scores):  # Samplers keep all that tie for the last place.
            is_cut = high < low.topk(int(top_k)).values[-1]
            if is_cut[draw.token] or "top-p-first" not in self.conventions:  # There, what is cut counts for top-p.
                scores[is_cut] = -math.inf
        return scores

    def allows(self, scores: torch.Tensor, token: int) -> bool:
        return bool(scores[token] > -math.inf and (not self.is_greedy or scores[token] >= scores.max()))


def _ids(tokens: list[int]) -> Any:
    return torch.tensor([tokens], dtype=torch.long)


@dataclass(frozen=True)
class Fit:
    log_likelihood: float
    surprise: float
    """The log of the highest likelihood ratio that a rival reaches."""
    ruled_out: Draw | None = None
    """The first token that cannot have been drawn."""

    @property
    def holds(self) -> bool:
        return self.surprise <= MOST_SURPRISE


def fit(sampler: Sampler, draws: list[Draw]) -> Fit:
    total, ratios = 0.0, torch.zeros(len(_POWERS) + len(_HEADS) + len(_TOPS))
    for draw in draws:
        scores = sampler.scores(draw)
        if is_in_doubt := not sampler.allows(scores, draw.token):
            scores = sampler.scores_in_doubt(draw)
        if not sampler.allows(scores, draw.token):
            return Fit(-math.inf, math.inf, draw)
        if not sampler.is_greedy:
            logprobs = scores.log_softmax(0)
            total += _logprob_past_the_cut(sampler, draw) if is_in_doubt else float(logprobs[draw.token])
            ratios += _log_ratios(logprobs[logprobs > -math.inf], float(logprobs[draw.token]))
    return Fit(total, float(ratios.max()))


def _logprob_past_the_cut(sampler: Sampler, draw: Draw) -> float:
    """The favourable scores would make a cut that is too narrow look likelier than the true one."""
    uncut = sampler.but(top_k=0, top_p=1, min_p=0)
    return float(uncut.scores(draw).log_softmax(0)[draw.token]) - _DOUBT


def _log_ratios(logprobs: torch.Tensor, drawn: float) -> torch.Tensor:
    ratios = [(power - 1) * drawn - float((power * logprobs).logsumexp(0)) for power in _POWERS]
    above, level = (float(logprobs[chosen].exp().sum()) for chosen in (logprobs > drawn, logprobs == drawn))
    for head in _HEADS:
        share_in_head = min(1.0, max(0.0, (head - above) / max(level, 1e-30)))
        ratios.append(math.log(0.99 * share_in_head / head + 0.01))
    ranked = logprobs.topk(min(max(_TOPS), len(logprobs))).values
    for last in (float(ranked[:count][-1]) for count in _TOPS):
        mass = float(logprobs[logprobs >= last].exp().sum())
        ratios.append(math.log(0.99 * (drawn >= last) / mass + 0.01))
    return torch.tensor(ratios)
