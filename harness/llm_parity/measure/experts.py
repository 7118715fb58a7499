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
from torch.overrides import TorchFunctionMode

from llm_parity.checkpoints.layout import Mixture
from llm_parity.measure.ledger import Ledger
from llm_parity.records.trace import Tap
from llm_parity.reference.models.arithmetic import is_projection
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, Pass, current_pass, first_tensor, wrapped

_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_TOP = (torch.topk, torch.Tensor.topk)
_UNSEEN_LOGITS = 8
"""Rounding units by which scores may differ, where the engine's logits are not known."""
_HUGE = 1e6


class _Router(TorchFunctionMode):
    """Follows one call of a mixture. Routers differ in all but this: a product gives logits, and top-k chooses."""

    def __init__(
        self, padded: PaddedBatch, count: int, see: Callable[[torch.Tensor], Any], chosen: torch.Tensor | None
    ) -> None:
        super().__init__()
        self._padded, self._count, self._see, self._chosen = padded, count, see, chosen
        self.awaits_logits = self.is_choosing = False
        self.scores: torch.Tensor | None = None
        """Those that the experts were chosen by, and `top` is how many."""
        self.top = 0
        self.margin = torch.zeros(len(padded.rows), device=padded.real.device)
        """How much better the router's own choice scores than the given one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.awaits_logits and function in _PRODUCTS and result.shape[-1] == self._count:
            return self.take_logits(result)
        if self.is_choosing and function in _TOP and self._padded.holds(args[0]):
            return self._choose(args[0], result)
        return result

    def take_logits(self, logits: torch.Tensor) -> torch.Tensor:
        self.awaits_logits = False
        engine_logits = self._see(self._padded.take(logits))
        return logits if engine_logits is None else self._padded.put(logits.clone(), engine_logits)

    def _choose(self, every: torch.Tensor, top_k: Any) -> Any:
        """Make the engine's choice among experts, or among groups of them."""
        scores, top = self._padded.take(every), top_k.indices.shape[-1]
        if scores.ndim != 2 or self._count % scores.shape[1]:
            return top_k
        if scores.shape[1] == self._count:
            self.scores, self.top = scores, top
        if self._chosen is None:
            return top_k
        used = torch.zeros_like(scores, dtype=torch.bool).scatter(
            1, self._chosen * scores.shape[1] // self._count, True
        )
        indices = scores.masked_fill(used, torch.inf).topk(top).indices
        values, order = scores.gather(1, indices).sort(descending=True)
        self.margin = self.margin.maximum(_margin(scores, values))
        forced = (
            self._padded.put(top_k.values.clone(), values),
            self._padded.put(top_k.indices.clone(), indices.gather(1, order)),
        )
        return torch.return_types.topk(forced)


def _margin(scores: torch.Tensor, taken: torch.Tensor) -> torch.Tensor:
    """Return the margin of the choice. `taken` is in descending order."""
    best = scores.float().topk(taken.shape[1]).values
    size = scores.float().nan_to_num(0, 0, 0).abs().amax(1).clamp_min(1e-30)
    return ((best - taken).amax(1) / size).nan_to_num(0, _HUGE)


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
        output, router = self._call(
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

    def _call(
        self,
        forward_pass: Pass,
        mixture: Mixture,
        call: Callable[[], Any],
        chosen: torch.Tensor | None,
        see: Callable[..., Any],
    ) -> tuple[Any, _Router]:
        router, side = _Router(forward_pass.padded, mixture.count, see, chosen), forward_pass.side
        scorer = side.module(mixture.scores.rpartition(".")[0])
        is_linear = is_projection(getattr(scorer, "base_layer", scorer))

        def route(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            router.is_choosing, router.awaits_logits = True, not is_linear
            output = forward(*args, **options)
            return router.take_logits(output) if is_linear else output

        with wrapped(scorer, route), router:
            return call(), router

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
        error, unit = self._margin.where(exists, _HUGE).cpu().numpy(), same_dtype.side.unit("")
        floor = np.full_like(error, 0 if Tap(mixture.router) in self._taps else _UNSEEN_LOGITS * unit)
        self._ledger.add(same_dtype, mixture.router, layer, "choice", (error, floor, np.zeros_like(error)), unit)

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

        router = self._call(forward_pass, mixture, call, None, see)[1]
        if router.scores is None:
            return None
        output = self._ledger.recorded(forward_pass, Tap(mixture.moe_block))[0]
        slack = torch.finfo(output.dtype).eps / 2 * (1 if Tap(mixture.router) in self._taps else _UNSEEN_LOGITS)
        ranked, sure = router.scores.sort(descending=True), max(0, router.top - 2)
        options, misses = [], []
        for last in combinations(range(sure, min(router.top + 3, mixture.count)), router.top - sure):
            places = [*range(sure), *last]
            may_be = _margin(router.scores, ranked.values[:, places]) <= slack
            if may_be.any():
                options.append(ranked.indices[:, places])
                reference_rows = forward_pass.padded.take(
                    first_tensor(self._call(forward_pass, mixture, call, options[-1], see)[0])
                )
                misses.append((reference_rows - output).norm(dim=1).nan_to_num(_HUGE).where(may_be, torch.inf))
        return torch.stack(options)[torch.stack(misses).argmin(0), torch.arange(len(output))]
