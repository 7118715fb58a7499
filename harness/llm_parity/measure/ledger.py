"""Reads the engine's rows for a lane, and keeps the score of each point at which they are compared."""

from dataclasses import replace

import numpy as np
import torch

from llm_parity.measure.alignment import Alignment
from llm_parity.measure.scoring import compare_rows
from llm_parity.records.measurements import Block, BlockKind, Rows
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.models.arithmetic import ANGLE_UNIT
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.passes import Pass


class Ledger:
    def __init__(self, batch: Batch, alignment: Alignment) -> None:
        self.batch, self._ranks = batch, alignment.ranks
        self._trace_rows, self._own = alignment.rows(batch), alignment.own(batch)
        self._truths: dict[tuple[str, str], list[tuple[torch.Tensor, np.ndarray | None, torch.Tensor | None]]] = {}
        keys = zip(self.steps_of(np.arange(len(self._own))).tolist(), batch.rows.request.tolist(), strict=True)
        slots = np.array([self._ranks[0].slots.get(key, (-1, False)) for key in keys])
        self._rows = replace(batch.rows, slot=slots[:, 0], is_last=slots[:, 1].astype(bool))
        self.reached: set[Tap] = set()
        self.blocks: list[Block] = []

    def read(self, tap: Tap, rows: np.ndarray, device: torch.device) -> list[torch.Tensor]:
        """What each rank recorded, for some rows of the batch."""
        return [rank.read(tap.key, self._trace_rows[rows]).to(device) for rank in self._ranks]

    def recorded(self, one: Pass, tap: Tap) -> list[torch.Tensor]:
        return self.read(tap, one.lane.rows, one.side.device)

    def steps_of(self, rows: np.ndarray) -> np.ndarray:
        return self._ranks[0].rows[self._trace_rows[rows], 2]

    def rows_at(self, rows: np.ndarray) -> Rows:
        return Rows(*(values[rows] for values in vars(self._rows).values()))

    def score(
        self,
        one: Pass,
        name: str,
        layer: int,
        kind: BlockKind,
        recorded: list[torch.Tensor],
        own: torch.Tensor,
        least_floor: np.ndarray | None = None,
        scale: torch.Tensor | None = None,
        step: str | None = None,
        spans: tuple[str, ...] = (),
        is_unrelated: bool = False,
    ) -> None:
        """The truth's rows are kept until the twin comes to the same point, and then the block is made."""
        if not one.side.is_twin:
            self._truths.setdefault((name, kind), []).append((own, least_floor, scale))
            return
        truth, least_floor, scale = self._truths[name, kind].pop(0)
        agree = all(torch.equal(recorded[0].view(torch.uint8), other.view(torch.uint8)) for other in recorded[1:])
        scores = [compare_rows(rows, truth, own, scale) for rows in (recorded[:1] if agree else recorded)]
        worst = max(range(len(scores)), key=lambda at: scores[at][0].mean())
        error, floor, gain = scores[worst]
        floor = floor if least_floor is None else np.maximum(floor, least_floor)
        if kind in ("queries", "keys"):
            floor = np.maximum(floor, self.batch.rows.position[one.lane.rows] * ANGLE_UNIT / 4)
        unit = one.side.unit(name if kind in ("attention", "mlp", "mixer", "layer", *OPERANDS) else "")
        rank = None if agree else self._ranks[worst].rank
        self.add(one, name, layer, kind, (error, floor, gain), unit)
        self.blocks[-1] = replace(self.blocks[-1], rank=rank, step=step, spans=spans, is_unrelated=is_unrelated)

    def add(
        self,
        one: Pass,
        name: str,
        layer: int,
        kind: BlockKind,
        scores: tuple[np.ndarray, np.ndarray, np.ndarray],
        unit: float,
    ) -> None:
        """Rows that the prefix cache supplied count for the request that computed them."""
        own = self._own[one.lane.rows]
        error, floor, gain = (values[own] for values in scores)
        rows = self.rows_at(one.lane.rows[own])
        self.blocks.append(Block(name, layer, kind, rows, error, floor, gain, unit))
