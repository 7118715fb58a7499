"""How much of an adapter's effect reaches the engine's logits, and how much of it survives rounding at all."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from llm_parity.measure.scoring import TOP, log_probabilities
from llm_parity.records.measurements import Effect, Position
from llm_parity.records.trace import Generated
from llm_parity.reference.models.reference import Variant
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.wrapping import wrapped

_ROWS_OF_A_CALL = 32


@dataclass(frozen=True)
class Share:
    """The slope of the served change on the intended one: 1 for all of an update, and 0 for the base."""

    value: float
    standard_error: float

    def __str__(self) -> str:
        return f"{max(0.0, self.value):.0%}"


def share_of(effects: list[Effect], noises: list[float]) -> Share | None:
    """Regress the served change on the intended one.

    At worst a position's noise, or all that the slope leaves unexplained there, lies along the adapter's effect.
    """
    intended = sum(effect.intended for effect in effects)
    if not intended > 0:
        return None
    slope = sum(effect.product for effect in effects) / intended
    misfits = (effect.served - 2 * slope * effect.product + slope**2 * effect.intended for effect in effects)
    terms = zip(effects, misfits, noises, strict=True)
    variance = sum(effect.intended * max(misfit, noise**2) for effect, misfit, noise in terms)
    return Share(slope, math.sqrt(variance) / intended)


def with_effects(
    positions: list[Position],
    completions: list[Generated],
    adapted: torch.Tensor,
    base: torch.Tensor,
    engine: torch.Tensor | None,
) -> list[Position]:
    """Add the adapter's effect to each position.

    The tensors are logits, with a row for each position. Without the engine's, its API's top tokens serve.
    """
    fp32 = adapted.nan_to_num(0, 1e4, -1e4).log_softmax(-1)
    before, served = log_probabilities(base, fp32), None if engine is None else log_probabilities(engine, fp32)
    width, measured = min(fp32.shape[1], base.shape[1]), []
    likeliest = fp32[:, :width].topk(min(TOP, width)).indices
    for row, position in enumerate(positions):
        if served is not None:
            tokens, engine_values = likeliest[row], served[row, likeliest[row]]
        else:
            top = completions[position.request].top[position.index : position.index + 1]
            reported = {token: value for step in top for token, value in step.items() if 0 <= token < width}
            tokens, engine_values = likeliest.new_tensor(list(reported)), fp32.new_tensor(list(reported.values()))
        has_numbers = len(tokens) and position.finite
        effect = (
            effect_of(fp32[row, tokens], before[row, tokens], engine_values.clamp_min(-1e4)) if has_numbers else None
        )
        measured.append(replace(position, effect=effect))
    return measured


def effect_of(adapted: torch.Tensor, base: torch.Tensor, served: torch.Tensor) -> Effect:
    intended, change = (adapted - base).double(), (served - base).double()
    return Effect(float(intended.square().mean()), float(change.square().mean()), float((intended * change).mean()))


class RoundingOfUpdate:
    """An adapter's term is added to an output that is rounded already, so a very small one is rounded away."""

    def __init__(self) -> None:
        self._kept = self._intended = 0.0

    @property
    def kept(self) -> float | None:
        """The slope of what was added on what should have been."""
        return self._kept / self._intended if self._intended > 0 else None

    @contextlib.contextmanager
    def watching(self, variant: Variant) -> Iterator[None]:
        """Measure it on the rows that the same-dtype reference's projections get meanwhile."""
        with contextlib.ExitStack() as stack:
            if isinstance(variant, StreamedReference) and len(variant.sides) == 2:
                for name, module in variant.sides[1].model.named_modules():
                    if "default" in getattr(module, "lora_A", ()) and not getattr(module, "lora_variant", None):
                        see = partial(self._see, variant.fp32.module(name))
                        stack.enter_context(wrapped(module.base_layer, see))
            yield

    def _see(self, exact: Any, forward: Callable[..., Any], inputs: torch.Tensor, /, *args: Any, **options: Any) -> Any:
        output = forward(inputs, *args, **options)
        step = max(1, inputs[..., 0].numel() // _ROWS_OF_A_CALL)
        rows, plain = (values.flatten(0, -2)[::step] for values in (inputs, output))
        down, up = (part["default"].weight for part in (exact.lora_A, exact.lora_B))
        term = rows.to(down.dtype) @ down.T @ up.T * exact.scaling["default"]
        added = (plain + term.to(plain.dtype)).double() - plain.double()
        size = plain.double().square().sum(1).clamp_min(1e-30)  # So that no few large rows decide it.
        self._kept += float(((added * term).sum(1) / size).nan_to_num(0, 0, 0).sum())
        self._intended += float((term.double().square().sum(1) / size).nan_to_num(0, 0, 0).sum())
        return output
