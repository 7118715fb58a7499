"""A compiled engine does not show its choice of experts. Where scores all but tie, either choice is right."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from llm_parity.checkpoints.layout import Mixture
from llm_parity.measure.routers import Router, call_routed
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, current_pass
from llm_parity.reference.models.wrapping import wrapped

_TIE = 8.0
"""Scores tie within so many times the same-dtype reference's error in them."""
_SWAPS = ((1, 0), (2, 0), (1, 1))
"""An expert that was taken, counted from the last, and one that was not, counted from the best."""


class Ties:
    """Every pass takes the experts of the FP32 reference's fed pass, unless it is told to try others."""

    def __init__(self) -> None:
        self._routers: dict[PaddedBatch, Router] = {}
        self._gaps: dict[PaddedBatch, list[torch.Tensor]] = {}
        self._other_choice: torch.Tensor | None = None

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for mixture in side.layout.mixtures.values():
                stack.enter_context(wrapped(side.module(mixture.moe_block), partial(self._mix, mixture)))
            yield

    def begin_layer(self, padded: PaddedBatch) -> None:
        self._routers.pop(padded, None)

    def _mix(self, mixture: Mixture, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        forward_pass = current_pass()
        leader, chosen = self._routers.get(forward_pass.padded), self._other_choice
        if chosen is None and leader and leader.scores is not None:
            chosen = leader.scores.topk(leader.top).indices
        output, router = call_routed(forward_pass, mixture, partial(forward, *args, **options), chosen, lambda _: None)
        if leader is None:
            self._routers[forward_pass.padded] = router
        elif forward_pass.is_fed and forward_pass.side.is_same_dtype:
            self._gaps.setdefault(forward_pass.padded, []).append(_least_gap(leader, router))
        return output

    def other_choices(self, padded: PaddedBatch) -> Iterator[None]:
        """Yield once for each of the next best choices in this layer. Meanwhile, its experts are taken."""
        leader = self._routers.get(padded)
        if leader is None or leader.scores is None:
            return
        ranked = leader.scores.argsort(descending=True)
        for taken, left in _SWAPS:
            if taken <= leader.top and leader.top + left < ranked.shape[1]:
                self._other_choice = ranked[:, : leader.top].clone()
                self._other_choice[:, -taken] = ranked[:, leader.top + left]
                yield
        self._other_choice = None

    def take_tied_rows(self, padded: PaddedBatch, prior: torch.Tensor) -> torch.Tensor:
        """Return which rows had a tie since the last call. `prior` is their error before that, in noise floors."""
        tied = torch.zeros_like(prior, dtype=torch.bool)
        for gap in self._gaps.pop(padded, ()):
            tied |= gap < _TIE * prior
        return tied


def _least_gap(fp32: Router, same_dtype: Router) -> torch.Tensor:
    """Return each row's gap between the last choice taken and the first left, in multiples of the scores' noise."""
    gaps = [torch.full_like(fp32.margin, 0.0 if fp32.scores is None else torch.inf)]
    for (scores, top), (rounded, _) in zip(fp32.rankings, same_dtype.rankings, strict=True):
        if top < scores.shape[1]:
            best = scores.topk(top + 1)
            errors = (rounded.gather(1, best.indices) - best.values)[:, -3:].nan_to_num(0, 0, 0)
            noise = errors.square().mean(1).sqrt()
            gap = (best.values[:, -2] - best.values[:, -1]) / noise.clamp_min(noise.median())
            gaps.append(gap.nan_to_num(0, torch.inf).to(gaps[0]))
    return torch.stack(gaps).amin(0)
