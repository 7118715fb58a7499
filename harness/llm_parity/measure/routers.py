"""Follows the reference's routers, and makes them take given experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from llm_parity.checkpoints.layout import Mixture
from llm_parity.reference.models.arithmetic import is_projection
from llm_parity.reference.models.passes import PaddedBatch, Pass
from llm_parity.reference.models.wrapping import wrapped

_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_TOP = (torch.topk, torch.Tensor.topk)
HUGE = 1e6


class Router(TorchFunctionMode):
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
        self.rankings: list[tuple[torch.Tensor, int]] = []
        """The same for each choice: among groups of experts, and among experts."""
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
        self.rankings.append((scores, top))
        if scores.shape[1] == self._count:
            self.scores, self.top = scores, top
        if self._chosen is None:
            return top_k
        used = torch.zeros_like(scores, dtype=torch.bool).scatter(
            1, self._chosen * scores.shape[1] // self._count, True
        )
        indices = scores.masked_fill(used, torch.inf).topk(top).indices
        values, order = scores.gather(1, indices).sort(descending=True)
        self.margin = self.margin.maximum(margin_of(scores, values))
        forced = (
            self._padded.put(top_k.values.clone(), values),
            self._padded.put(top_k.indices.clone(), indices.gather(1, order)),
        )
        return torch.return_types.topk(forced)


def margin_of(scores: torch.Tensor, taken: torch.Tensor) -> torch.Tensor:
    """Return the margin of the choice. `taken` is in descending order."""
    best = scores.float().topk(taken.shape[1]).values
    size = scores.float().nan_to_num(0, 0, 0).abs().amax(1).clamp_min(1e-30)
    return ((best - taken).amax(1) / size).nan_to_num(0, HUGE)


def call_routed(
    forward_pass: Pass,
    mixture: Mixture,
    call: Callable[[], Any],
    chosen: torch.Tensor | None,
    see: Callable[..., Any],
) -> tuple[Any, Router]:
    """Call a mixture. `see` may replace its logits, and it takes the `chosen` experts where those are given."""
    router, side = Router(forward_pass.padded, mixture.count, see, chosen), forward_pass.side
    scorer = side.module(mixture.scores.rpartition(".")[0])
    is_linear = is_projection(getattr(scorer, "base_layer", scorer))

    def route(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        router.is_choosing, router.awaits_logits = True, not is_linear
        output = forward(*args, **options)
        return router.take_logits(output) if is_linear else output

    with wrapped(scorer, route), router:
        return call(), router
