"""Block replay: the engine's own input to each block goes through the truth's block and the twin's."""

import sys

import numpy as np
import torch

from llm_parity.checkpoints.families import Family, Sublayer
from llm_parity.records.internals import RotaryProbe
from llm_parity.records.measurements import Block, BlockKind, Rows
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.comparing.alignment import Alignment
from llm_parity.reference.comparing.experts import engine_choice
from llm_parity.reference.comparing.scoring import compare_rows
from llm_parity.reference.models.arithmetic import ANGLE_UNIT
from llm_parity.reference.models.attention import joined
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.forward import Forward


def taps_for(family: Family, depth: int) -> list[Tap]:
    """They leave no gap: each recorded point follows from the points before it by one module or one sum."""
    taps = []
    for layer in (f"{family.layers}.{index}" for index in range(depth)):
        for sublayer in (family.attention, family.mlp):
            taps.append(Tap(f"{layer}.{sublayer.norm}", "stream"))
            taps += [Tap(f"{layer}.{name}") for name in (sublayer.norm, sublayer.block, sublayer.after) if name]
        taps += [Tap(f"{layer}.{family.attention.block}", operand) for operand in OPERANDS]
        if family.router:
            taps.append(Tap(f"{layer}.{family.mlp.block}.{family.router}"))
    return [*taps, Tap(family.final_norm, "stream"), Tap(family.final_norm)]


class Replay:
    def __init__(self, family: Family, batch: Batch, alignment: Alignment, rotary: list[RotaryProbe]) -> None:
        self._family, self._ranks = family, alignment.ranks
        self._trace_rows, self._own = alignment.rows(batch), alignment.own(batch)
        self._rows = Rows(*(values[self._own] for values in vars(batch.rows).values()))
        longest = max(len(sequence.tokens) for sequence in batch.sequences)
        self._rotary = [probe for probe in rotary if probe.positions.max() < longest]
        self._addends: tuple[torch.Tensor, torch.Tensor] | None = None
        self._passes: list[Forward] = []
        self.blocks: list[Block] = []

    def read(self, tap: Tap, rows: np.ndarray | slice = slice(None)) -> list[torch.Tensor]:
        """What each rank recorded."""
        return [rank.read(tap.key, self._trace_rows[rows]).to(self._passes[0].side.device) for rank in self._ranks]

    def before_layer(self, layer: int, passes: list[Forward]) -> None:
        self._passes = passes
        for sublayer in (self._family.attention, self._family.mlp):
            self._sublayer(layer, sublayer)

    def after_sublayer(self, layer: int, outputs: dict[str, torch.Tensor]) -> None:
        pass

    def finish(self, passes: list[Forward]) -> None:
        name, depth = self._family.final_norm, len(passes[0].side.streamed)
        stream = self._stream(name, depth - 1)
        expected = [one.side.module(name)(stream.to(one.side.dtype)) for one in passes]
        self._score(name, depth, "norm", self.read(Tap(name)), expected)

    def _sublayer(self, layer: int, sublayer: Sublayer) -> None:
        prefix, is_attention = f"{self._family.layers}.{layer}", sublayer is self._family.attention
        layer_of_last_sum = layer - 1 if is_attention else layer
        rows = stream = self._stream(f"{prefix}.{sublayer.norm}", layer_of_last_sum)
        for name in filter(None, (sublayer.norm, sublayer.block, sublayer.after)):
            recorded = self.read(Tap(f"{prefix}.{name}"))
            kind: BlockKind = "norm" if name != sublayer.block else "attention" if is_attention else "mlp"
            if kind == "mlp" and self._family.router:
                self._follow_router(layer, rows, recorded[0])
            if kind == "attention":
                expected = self._attend(layer, f"{prefix}.{name}", rows)
            else:
                expected = [one.apply(layer, name, rows) for one in self._passes]
            self._score(f"{prefix}.{name}", layer, kind, recorded, expected)
            rows = recorded[0]
        self._addends = (stream, rows)

    def _attend(self, layer: int, name: str, rows: torch.Tensor) -> list[torch.Tensor]:
        """Judges the engine's queries, keys and values, then gives them to both sides.

        The softmax magnifies their rounding, and every row attends to the same few keys. So taken as one step, a block
        would have a large error that does not average out.
        """
        self._replay_rotary(layer, name)
        block = self._passes[0].block(layer, self._family.attention.block)
        given = joined(block, [self.read(Tap(name, operand)) for operand in OPERANDS])
        outputs, operands = zip(*(one.attend(layer, rows, given) for one in self._passes), strict=True)
        for operand, recorded, *expected in zip(OPERANDS, given, *operands, strict=True):
            self._score(name, layer, operand, [recorded], expected)
        return list(outputs)

    def _stream(self, norm: str, layer: int) -> torch.Tensor:
        """Checks the stream that reaches a norm: it is the embedding, or the last stream plus the last block."""
        recorded = self.read(Tap(norm, "stream"))
        if self._addends is None:
            self._score(self._family.embedding, -1, "embedding", recorded, [one.stream for one in self._passes])
        else:
            first, second = (addend.to(self._passes[0].side.dtype) for addend in self._addends)
            # Element by element, since a few huge elements would hide any error in the rest.
            scale = first.abs() + second.abs() + torch.finfo(recorded[0].dtype).tiny
            sums = [first + second, self._addends[0] + self._addends[1]]
            self._score(f"{self._family.layers}.{layer}", layer, "sum", recorded, sums, scale)
        return recorded[0]

    def _follow_router(self, layer: int, rows: torch.Tensor, output: torch.Tensor) -> None:
        """Judges the router's logits, then gives both sides the engine's choice of experts."""
        name = f"{self._family.mlp.block}.{self._family.router}"
        full_name, truth = f"{self._family.layers}.{layer}.{name}", self._passes[0]
        recorded = self.read(Tap(full_name))
        self._score(full_name, layer, "router", recorded, [one.apply(layer, name, rows) for one in self._passes])
        experts = engine_choice(truth, layer, rows, recorded[0], output)
        for one in self._passes:
            one.experts = experts

    def _replay_rotary(self, layer: int, name: str) -> None:
        for probe in (probe for probe in self._rotary if probe.module == name):
            expected = []
            for one in self._passes:
                rotate = sys.modules[type(one.side.module(name)).__module__].apply_rotary_pos_emb
                query = probe.before.to(one.side.device, one.side.dtype)[None, None]
                cos, sin = (table[:, probe.positions] for table in one.angles(layer))
                expected.append(rotate(query, query, cos, sin)[0][0, 0])
            error, floor, gain = compare_rows(probe.after.to(expected[0].device), *expected)
            positions = probe.positions.numpy()
            rows = Rows(np.full(len(positions), -1), positions, np.zeros(len(positions), bool))
            unit = self._passes[1].side.unit("")
            floor = np.maximum(floor, positions * ANGLE_UNIT)
            self.blocks.append(Block(name, layer, "rotary", rows, error, floor, gain, unit))

    def _score(
        self,
        name: str,
        layer: int,
        kind: BlockKind,
        recorded: list[torch.Tensor],
        expected: list[torch.Tensor],
        scale: torch.Tensor | None = None,
    ) -> None:
        agree = all(torch.equal(recorded[0].view(torch.uint8), other.view(torch.uint8)) for other in recorded[1:])
        distinct = recorded[:1] if agree else recorded
        scores = [compare_rows(rows, expected[0], expected[1], scale) for rows in distinct]
        worst = max(range(len(scores)), key=lambda at: scores[at][0].mean())
        error, floor, gain = (values[self._own] for values in scores[worst])
        if kind in ("queries", "keys"):
            floor = np.maximum(floor, self._rows.position * ANGLE_UNIT / 4)
        unit = self._passes[1].side.unit(name if kind in ("attention", "mlp", *OPERANDS) else "")
        rank = None if agree else self._ranks[worst].rank
        self.blocks.append(Block(name, layer, kind, self._rows, error, floor, gain, unit, rank))

    def score_head(self, rows: np.ndarray, logits: torch.Tensor, every: Rows) -> None:
        normed = self.read(Tap(self._family.final_norm), rows)[0]
        truth, twin = (one.side.head(normed) for one in self._passes)
        width = min(truth.shape[1], logits.shape[1])
        engine = logits[:, :width].to(truth.device)
        error, floor, gain = compare_rows(engine, truth[:, :width], twin[:, :width])
        side, chosen = self._passes[1].side, Rows(*(values[rows] for values in vars(every).values()))
        name = self._family.head
        self.blocks.append(Block(name, len(side.streamed), "head", chosen, error, floor, gain, side.unit(name)))
