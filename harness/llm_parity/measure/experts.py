"""Judges the engine's routers, and makes every pass take the experts that the engine took.

Rounding alone can change a choice between two experts, and the block's output is then quite another.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch

from llm_parity.checkpoints.layout import Mixture
from llm_parity.measure.ledger import Ledger
from llm_parity.measure.routers import HUGE, call_routed, margin_of
from llm_parity.records.trace import Tap
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, Pass, current_pass
from llm_parity.reference.models.wrapping import first_tensor, wrapped

_UNSEEN_LOGITS = 8
"""Rounding units by which scores may differ, where the engine's logits are not known."""


class Routing:
    def __init__(self, ledger: Ledger, taps: set[Tap]) -> None:
        self._ledger, self._taps = ledger, taps
        self._choices: dict[PaddedBatch, torch.Tensor | None] = {}
        """In the layer at hand. The FP32 reference's fed pass finds them, and the others follow."""
        self._margin = torch.zeros(0)
        self.is_followed = True

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer, mixture in side.layout.mixtures.items():
                stack.enter_context(wrapped(side.module(mixture.moe_block), partial(self._mix, layer, mixture)))
            yield

    def _mix(self, layer: int, mixture: Mixture, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        forward_pass, call = current_pass(), partial(forward, *args, **options)
        leads, choice = forward_pass.is_fed and not forward_pass.side.is_same_dtype, Tap(mixture.router, "choice")
        if leads:
            self._choices[forward_pass.padded] = self._find_choice(forward_pass, mixture, call)
        chosen = self._choices[forward_pass.padded]
        output, router = call_routed(
            forward_pass, mixture, call, chosen, partial(self._see_logits, forward_pass, layer, mixture)
        )
        if leads:
            self._margin = router.margin
            self._ledger.reached.add(choice)
        if leads and router.scores is None:  # It chooses in some other way than by top-k.
            self._choices[forward_pass.padded] = None
            self.is_followed &= Tap(mixture.router) in self._taps
        if forward_pass.is_fed and not leads and chosen is not None and choice in self._taps:
            self._score_choice(forward_pass, layer, mixture)
        return output

    def _engine_logits(
        self, forward_pass: Pass, mixture: Mixture, reference_logits: torch.Tensor
    ) -> list[torch.Tensor]:
        recorded = self._ledger.recorded(forward_pass, Tap(mixture.router)) if Tap(mixture.router) in self._taps else []
        return recorded if recorded and recorded[0].shape == reference_logits.shape else []

    def _see_logits(
        self, forward_pass: Pass, layer: int, mixture: Mixture, reference_logits: torch.Tensor
    ) -> torch.Tensor | None:
        """Score the router's logits, and return the engine's.

        A free pass gets them only where it can be made to follow in no other way.
        """
        recorded = (
            self._engine_logits(forward_pass, mixture, reference_logits)
            if forward_pass.is_fed or self._choices[forward_pass.padded] is None
            else []
        )
        if recorded and forward_pass.is_fed:
            self._ledger.reached.add(Tap(mixture.router))
            self._ledger.score(forward_pass, mixture.router, layer, "router", recorded, reference_logits)
        return recorded[0] if recorded else None

    def _score_choice(self, same_dtype: Pass, layer: int, mixture: Mixture) -> None:
        told = self._ledger.recorded(same_dtype, Tap(mixture.router, "choice"))[0]
        exists = ((told >= 0) & (told < mixture.count) & (told == told.round())).all(1)
        error, unit = self._margin.where(exists, HUGE).cpu().numpy(), same_dtype.side.unit("")
        floor = np.full_like(error, 0 if Tap(mixture.router) in self._taps else _UNSEEN_LOGITS * unit)
        held = self._ledger.held(same_dtype, Tap(mixture.router, "choice"))
        self._ledger.add(same_dtype, mixture.router, layer, "choice", (error, floor, np.zeros_like(error)), unit, held)

    def _find_choice(self, forward_pass: Pass, mixture: Mixture, call: Callable[[], Any]) -> torch.Tensor | None:
        if Tap(mixture.router, "choice") in self._taps:
            told = self._ledger.recorded(forward_pass, Tap(mixture.router, "choice"))[0]
            return told.nan_to_num(0).clamp(0, mixture.count - 1).long()
        if Tap(mixture.moe_block) not in self._taps:
            self.is_followed = False
            return None
        return self._choice_from_output(forward_pass, mixture, call)

    def _choice_from_output(self, forward_pass: Pass, mixture: Mixture, call: Callable[[], Any]) -> torch.Tensor | None:
        """Find the experts that the engine took among scores that tie, from its output."""

        def see(reference_logits: torch.Tensor) -> torch.Tensor | None:
            return next(iter(self._engine_logits(forward_pass, mixture, reference_logits)), None)

        router = call_routed(forward_pass, mixture, call, None, see)[1]
        if router.scores is None:
            return None
        output = self._ledger.recorded(forward_pass, Tap(mixture.moe_block))[0]
        slack = torch.finfo(output.dtype).eps / 2 * (1 if Tap(mixture.router) in self._taps else _UNSEEN_LOGITS)
        ranked, sure = router.scores.sort(descending=True), max(0, router.top - 2)
        options, misses = [], []
        for last in combinations(range(sure, min(router.top + 3, mixture.count)), router.top - sure):
            places = [*range(sure), *last]
            may_be = margin_of(router.scores, ranked.values[:, places]) <= slack
            if may_be.any():
                options.append(ranked.indices[:, places])
                reference_rows = forward_pass.padded.take(
                    first_tensor(call_routed(forward_pass, mixture, call, options[-1], see)[0])
                )
                misses.append((reference_rows - output).norm(dim=1).nan_to_num(HUGE).where(may_be, torch.inf))
        return torch.stack(options)[torch.stack(misses).argmin(0), torch.arange(len(output))]
