"""Narrows a fault down within a block: which projection, which head, which rank."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from llm_parity.checkpoints.families import Sublayer
from llm_parity.records.measurements import Part
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.comparing.alignment import Alignment
from llm_parity.reference.comparing.scoring import compare_rows
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.attention import joined
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.forward import Forward
from llm_parity.reference.models.layerwise import LayerwiseModel


class Parts:
    """The block's input goes through its first projections, then on to the last one's input, then through that."""

    def __init__(self, side: LayerwiseModel, block: str) -> None:
        family = side.family
        self._block, self._layer = block, family.layer_of(block)
        self._sublayer: Sublayer = family.attention if block.endswith(f".{family.attention.block}") else family.mlp
        self._last = f"{block}.{self._sublayer.last_projection}"
        inner = [slot for name, slot in side.slots.items() if name.startswith(f"{block}.") and len(slot.shape) == 2]
        modules = [slot.name.removesuffix(".weight") for slot in inner if arithmetic.is_projection(slot.module)]
        self._first = [name for name in modules if name != self._last]
        self._input = Tap(f"{family.layers}.{self._layer}.{self._sublayer.norm}")
        self._operands = [Tap(block, operand) for operand in OPERANDS if self._sublayer is family.attention]
        inner_taps = [*map(Tap, self._first), *self._operands, Tap(self._last, "input")]
        self.taps = [self._input, *inner_taps, Tap(block)] if modules else []
        self.parts: list[Part] = []

    def attach(self, batch: Batch, alignment: Alignment) -> "Parts":
        self._ranks, self._rows = alignment.ranks, alignment.rows(batch)
        self._last_position = int(batch.rows.position.max())
        return self

    def _read(self, tap: Tap, device: torch.device) -> list[torch.Tensor]:
        return [rank.read(tap.key, self._rows).to(device) for rank in self._ranks]

    def before_layer(self, layer: int, passes: list[Forward]) -> None:
        if layer != self._layer:
            return
        truth, unit = passes[0].side, passes[1].side.unit(self._block)
        rows = self._read(self._input, truth.device)[0]
        for name in self._first:
            if len(self._ranks) == 1 or len(self._first) > 1:  # A joined projection is interleaved over the ranks.
                expected = [one.side.module(name)(rows.to(one.side.dtype)) for one in passes]
                self._by_rank(name, self._read(Tap(name), truth.device), expected, unit, None)
        recorded = self._read(Tap(self._last, "input"), truth.device)
        if self._operands:
            self._attention(layer, passes, rows, recorded, unit)
        else:
            with self._inputs_of_last(passes) as inside:
                for one in passes:
                    one.apply(layer, self._sublayer.block, rows)
            self._by_rank("activation", recorded, inside, unit, None)
        expected = [one.side.module(self._last)(torch.cat(recorded, 1).to(one.side.dtype)) for one in passes]
        score = _score(self._read(Tap(self._block), truth.device)[0], *expected, unit=unit)
        self.parts.append(Part(self._last, None, score))

    def _attention(
        self, layer: int, passes: list[Forward], rows: torch.Tensor, mixed: list[torch.Tensor], unit: float
    ) -> None:
        shares = [self._read(tap, rows.device) for tap in self._operands]
        given = joined(passes[0].block(layer, self._sublayer.block), shares)
        with self._inputs_of_last(passes) as inside:
            operands = [one.attend(layer, rows, given)[1] for one in passes]
        head = given[0].shape[1] // passes[0].side.config.num_attention_heads
        for name, recorded, *expected in zip(OPERANDS, shares, *operands, strict=True):
            floor = unit if name == "values" else max(unit, self._last_position * arithmetic.ANGLE_UNIT)
            self._by_rank(name, recorded, expected, floor, head if name == "queries" else None)
        self._by_rank("attention heads", mixed, inside, unit, head)

    @contextlib.contextmanager
    def _inputs_of_last(self, passes: list[Forward]) -> Iterator[list[torch.Tensor]]:
        inputs: list[torch.Tensor] = []
        with contextlib.ExitStack() as hooks:
            for last in (one.side.model.get_submodule(self._last) for one in passes):
                hooks.enter_context(last.register_forward_pre_hook(partial(_keep, inputs)))
            yield inputs

    def _by_rank(
        self, name: str, recorded: list[torch.Tensor], expected: list[torch.Tensor], unit: float, head: int | None
    ) -> None:
        for rank, rows in enumerate(recorded):
            width = rows.shape[1]
            start = rank * (expected[0].shape[1] // width) // len(recorded) * width
            truth, twin = (values[:, start : start + width] for values in expected)
            heads = {
                (start + at) // head: _score(*(values[:, at : at + head] for values in (rows, truth, twin)), unit=unit)
                for at in (range(0, width, head) if head else ())
                if head
            }
            self.parts.append(
                Part(name, rank if len(recorded) > 1 else None, _score(rows, truth, twin, unit=unit), heads)
            )

    def after_sublayer(self, layer: int, outputs: dict[str, torch.Tensor]) -> None:
        pass

    def finish(self, passes: list[Forward]) -> None:
        pass


def _keep(inputs: list[torch.Tensor], module: Any, args: tuple[torch.Tensor, ...]) -> None:
    inputs.append(args[0].flatten(0, -2))


def _score(*rows: torch.Tensor, unit: float) -> float:
    """Of the engine's rows, the truth's and the twin's."""
    error, floor, _ = compare_rows(*rows)
    return float(np.sqrt(np.mean(error**2)) / max(np.sqrt(np.mean(floor**2)), unit))
