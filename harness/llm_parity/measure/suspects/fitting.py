"""Tries the dear suspects on a block that has failed, and fits the value of each number that bears on it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from llm_parity.checkpoints.context import is_window
from llm_parity.checkpoints.layout import in_any_layer, is_within
from llm_parity.measure.suspects import candidates
from llm_parity.measure.suspects.dataflow import DATAFLOW_SUSPECTS
from llm_parity.measure.suspects.projecting import Bench, Hypothesis, leading_layers
from llm_parity.measure.suspects.routine import hypotheses_for
from llm_parity.records.finding import listing
from llm_parity.records.measurements import Block
from llm_parity.records.suspects import Suspect, SuspectFit
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.changed import Change
from llm_parity.reference.models.layerwise import LayerwiseModel, Slot

_ROWS = 64
_LONGEST_TO_FIT = 512
_FACTORS = (1.02, 1.1, 1.5, 3, 10, 100, 1000, 10_000, 100_000)
_TRIAL_FACTORS = (3, 1000)
"""They show whether a number bears on the block. Three times a norm's epsilon changes nothing."""
_ZOOMS = 10
_MOST_FITTED = 2
_AS_GOOD = 1.05


@dataclass(frozen=True)
class _Number:
    stated: float
    hypotheses_at: Callable[[float], list[Hypothesis]]
    """Empty where the model refuses the value."""


def try_dear_suspects(bench: Bench, block: Block, sequence: Sequence, first_wrong: int) -> list[SuspectFit]:
    """Try them on the rows of one request, from the first position at which `block` is wrong."""
    variant, config = bench.variant, bench.variant.fp32.config
    depth = leading_layers(variant.layout, config)
    if block.kind == "head":
        batch = Batch([sequence])
    elif block.layer < depth:
        wanted = range(first_wrong, first_wrong + _ROWS)
        batch = bench.rows_of(sequence, [wanted] if wanted.stop <= _LONGEST_TO_FIT else [range(1), wanted])
    else:
        return []  # The first layer of its kind is right, so no setting is at fault.

    def run(hypotheses: list[Hypothesis], layers: int = depth) -> list[SuspectFit]:
        return bench.in_head(hypotheses, batch) if block.kind == "head" else bench.in_layers(hypotheses, batch, layers)

    def residuals(choices: list[list[Hypothesis]]) -> list[float]:
        firsts = [choice[0] for choice in choices if choice]
        fits = iter(run(firsts, max(0, block.layer) + 1) if firsts else ())
        return [_residual(next(fits), block) if choice else math.inf for choice in choices]

    misreadings = [*candidates.routine(config, len(sequence.tokens)), *candidates.gross(config, first_wrong)]
    hypotheses = [*hypotheses_for(variant, misreadings), *_of_adapter(variant.fp32), *_of_biases(variant.fp32, block)]
    if len(batch.sequences) == 1 and block.kind in ("attention", "mixer"):
        hypotheses += [Hypothesis(suspect, dataflow=flow) for flow, suspect in DATAFLOW_SUSPECTS.items()]
    if block.kind == "head" or batch.starts[-1] <= _LONGEST_TO_FIT:
        hypotheses += _fitted(list(_numbers(bench)), residuals)
    return [fit for fit in run(hypotheses) if fit.projections]


def _residual(fit: SuspectFit, block: Block) -> float:
    """Return the share of the block's error that the suspect leaves. It is infinite where it changes nothing there."""
    own = (p for p in fit.projections if (p.name, p.kind, p.step) == (block.name, block.kind, block.step))
    return next((float(p.residual.sum() / p.error.sum()) for p in own if p.error.any()), math.inf)


def _numbers(bench: Bench) -> Iterator[_Number]:
    for path, stated in candidates.fields_of(bench.variant.fp32.config).items():
        if candidates.is_number(stated) and stated > 0 and not candidates.is_count(stated) and not is_window(path[-1]):

            def at(value: float, path: candidates.Path = path, stated: Any = stated) -> list[Hypothesis]:
                held = round(value) if type(stated) is int else value
                return hypotheses_for(bench.variant, [candidates.acting_on(path, stated, held)])

            yield _Number(stated, at)
    if _lora_layers(bench.variant.fp32):

        def scaled(factor: float) -> list[Hypothesis]:
            claim = f"scales the adapter by {factor:.3g} times what `lora_alpha` and `r` call for"
            return [_with_scale(bench.variant.fp32, claim, lambda layer: layer.scaling["default"] * factor)]

        yield _Number(1.0, scaled)


def _fitted(numbers: list[_Number], residuals: Callable[[list[list[Hypothesis]]], list[float]]) -> list[Hypothesis]:
    """Search each number's value on a logarithmic scale. All values of one round share a walk through the layers."""
    tried: dict[_Number, dict[float, float]] = {number: {number.stated: 1.0} for number in numbers}

    def evaluate(points: list[tuple[_Number, float]]) -> None:
        points = [(number, value) for number, value in dict.fromkeys(points) if value not in tried[number]]
        for (number, value), residual in zip(points, residuals([n.hypotheses_at(v) for n, v in points]), strict=True):
            tried[number][value] = residual

    def best(number: _Number) -> float:
        return min(tried[number], key=tried[number].__getitem__)

    evaluate([(number, number.stated * factor) for number in numbers for factor in _TRIAL_FACTORS])
    numbers = [n for n in numbers if any(tried[n][n.stated * factor] < math.inf for factor in _TRIAL_FACTORS)]
    evaluate([(number, number.stated * factor**sign) for number in numbers for factor in _FACTORS for sign in (-1, 1)])
    numbers = [number for number in numbers if best(number) != number.stated]
    numbers = sorted(numbers, key=lambda number: min(tried[number].values()))[:_MOST_FITTED]
    for _ in range(_ZOOMS if numbers else 0):
        evaluate([(number, value) for number in numbers for value in _beside(best(number), sorted(tried[number]))])
    rounded = {number: [float(f"{best(number):.{digits}g}") for digits in (1, 2, 3, 4)] for number in numbers}
    evaluate([(number, value) for number in numbers for value in rounded[number]])
    fitted = []
    for number in numbers:
        as_good = (value for value in rounded[number] if tried[number][value] <= _AS_GOOD * tried[number][best(number)])
        fitted += number.hypotheses_at(next(as_good, rounded[number][-1]))
    return fitted


def _beside(value: float, values: list[float]) -> list[float]:
    """Return the points halfway to its neighbours."""
    at = values.index(value)
    return [math.sqrt(value * other) for other in values[max(0, at - 1) : at + 2] if other != value]


def _lora_layers(side: LayerwiseModel) -> list[Any]:
    return [module for module in side.model.modules() if "default" in getattr(module, "lora_alpha", ())]


def _with_scale(side: LayerwiseModel, claim: str, scale_of: Callable[[Any], float]) -> Hypothesis:
    changes = [Change(layer.scaling, "default", scale_of(layer)) for layer in _lora_layers(side)]
    return Hypothesis(Suspect("adapter-scale", "adapter", claim), changes)


def _of_adapter(side: LayerwiseModel) -> Iterator[Hypothesis]:
    """Yield the usual wrong scales. One that is the right scale changes nothing, and so is never named."""
    scales: dict[str, Callable[[Any], float]] = {
        "ignores the adapter's `use_rslora`: it divides `lora_alpha` by `r`, and not by its root": (
            lambda layer: layer.lora_alpha["default"] / layer.r["default"]
        ),
        "acts as if the adapter had `use_rslora`: it divides `lora_alpha` by the root of `r`": (
            lambda layer: layer.lora_alpha["default"] / layer.r["default"] ** 0.5
        ),
        "ignores the adapter's `lora_alpha`, and does not scale it": lambda layer: 1.0,
    }
    if _lora_layers(side):
        yield from (_with_scale(side, claim, scale_of) for claim, scale_of in scales.items())


def _of_biases(side: LayerwiseModel, block: Block) -> Iterator[Hypothesis]:
    """Yield each bias of the block left out, in every layer, and then all of them."""

    def without(names: list[str]) -> Hypothesis:
        kinds = set(map(in_any_layer, names))
        slots = [slot for name, slot in side.slots.items() if in_any_layer(name) in kinds]
        changes = [Change(slot.module._parameters, "bias", torch.zeros_like(slot.values)) for slot in slots]
        return Hypothesis(Suspect("bias-dropped", "bias", f"does not add {listing(names, len(names))}"), changes)

    biases = [name for name, slot in side.slots.items() if is_within(name, block.name) and _is_bias(slot)]
    yield from (without([name]) for name in biases)
    if len(biases) > 1:
        yield without(biases)


def _is_bias(slot: Slot) -> bool:
    return slot.attribute == "bias" and "bias" in slot.module._parameters
