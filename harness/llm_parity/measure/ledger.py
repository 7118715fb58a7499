"""Reads the engine's rows for a padded batch, and keeps the score of each point at which they are compared."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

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
        self._fp32_rows: dict[tuple[str, str], list[tuple[torch.Tensor, np.ndarray | None, torch.Tensor | None]]] = {}
        keys = zip(self.steps_of(np.arange(len(self._own))).tolist(), batch.rows.request.tolist(), strict=True)
        slots = np.array([self._ranks[0].slots.get(key, (-1, False)) for key in keys])
        self._rows = replace(batch.rows, slot=slots[:, 0], is_last=slots[:, 1].astype(bool))
        self.sums_in_16_bits = self._ranks[0].sums_in_16_bits
        self.reached: set[Tap] = set()
        self.blocks: list[Block] = []

    def _shares(self, tap: Tap, rows: np.ndarray, device: torch.device) -> list[torch.Tensor]:
        return [rank.read(tap.key, self._trace_rows[rows]).to(device) for rank in self._ranks]

    def read(self, tap: Tap, rows: np.ndarray, device: torch.device) -> list[torch.Tensor]:
        """Return what each rank recorded, for some rows of the batch. Where those are terms of a sum, return that."""
        shares = self._shares(tap, rows, device)
        if self._ranks[0].taps[tap.key].get("may_be_partial") and not _agree(shares):
            return [torch.stack(shares).float().sum(0).to(shares[0].dtype)]
        return shares

    def recorded(self, forward_pass: Pass, tap: Tap) -> list[torch.Tensor]:
        return self.read(tap, forward_pass.padded.rows, forward_pass.side.device)

    def size_of_terms(self, forward_pass: Pass, tap: Tap) -> torch.Tensor | None:
        """For an output that three ranks or more add up. They round sums on the way, which may cancel in the end."""
        if len(self._ranks) < 3 or not self._ranks[0].taps[tap.key].get("may_be_partial"):
            return None
        shares = self._shares(tap, forward_pass.padded.rows, forward_pass.side.device)
        return None if _agree(shares) else torch.stack(shares).abs().amax(0)

    def held(self, forward_pass: Pass, tap: Tap) -> np.ndarray:
        return self._ranks[0].holds(tap.key, self._trace_rows[forward_pass.padded.rows])

    def steps_of(self, rows: np.ndarray) -> np.ndarray:
        return self._ranks[0].rows[self._trace_rows[rows], 2]

    def rows_at(self, rows: np.ndarray) -> Rows:
        return Rows(*(values[rows] for values in vars(self._rows).values()))

    def least_floor(self, forward_pass: Pass, kind: BlockKind, measured: np.ndarray | None) -> np.ndarray | None:
        """Return each row's least floor: the one that replay measured, and the error of RoPE's angles."""
        if kind not in ("queries", "keys"):
            return measured
        angles = self.batch.rows.position[forward_pass.padded.rows] * ANGLE_UNIT / 4
        return angles if measured is None else np.maximum(angles, measured)

    def score(
        self,
        forward_pass: Pass,
        name: str,
        layer: int,
        kind: BlockKind,
        recorded: list[torch.Tensor],
        reference_rows: torch.Tensor,
        least_floor: np.ndarray | None = None,
        scale: torch.Tensor | None = None,
        step: str | None = None,
        spans: tuple[str, ...] = (),
        is_unrelated: bool = False,
        held: np.ndarray | bool = True,
    ) -> None:
        """Keep the FP32 rows until the same-dtype reference reaches the same point, and then score the block."""
        if not forward_pass.side.is_same_dtype:
            self._fp32_rows.setdefault((name, kind), []).append((reference_rows, least_floor, scale))
            return
        fp32, least_floor, scale = self._fp32_rows[name, kind].pop(0)
        agree = _agree(recorded)
        scores = [compare_rows(rows, fp32, reference_rows, scale) for rows in (recorded[:1] if agree else recorded)]
        worst = max(range(len(scores)), key=lambda at: scores[at][0].mean())
        error, floor, gain = scores[worst]
        if (least := self.least_floor(forward_pass, kind, least_floor)) is not None:
            floor = np.maximum(floor, least)
        rank = None if agree else self._ranks[worst].rank
        details: dict[str, Any] = {"rank": rank, "step": step, "spans": spans, "is_unrelated": is_unrelated}
        details["sums_in_16_bits"] = self.sums_in_16_bits and kind in ("attention", "layer")
        self.add(
            forward_pass, name, layer, kind, (error, floor, gain), unit_of(forward_pass, name, kind), held, **details
        )

    def add(
        self,
        forward_pass: Pass,
        name: str,
        layer: int,
        kind: BlockKind,
        scores: tuple[np.ndarray, np.ndarray, np.ndarray],
        unit: float,
        judged: np.ndarray | bool = True,
        **details: Any,
    ) -> None:
        """Keep a block's scores. Rows that the prefix cache supplied count for the request that computed them."""
        is_own_row = self._own[forward_pass.padded.rows] & judged
        error, floor, gain = (values[is_own_row] for values in scores)
        rows = self.rows_at(forward_pass.padded.rows[is_own_row])
        self.blocks.append(Block(name, layer, kind, rows, error, floor, gain, unit, **details))


def _agree(shares: list[torch.Tensor]) -> bool:
    return all(torch.equal(shares[0].view(torch.uint8), other.view(torch.uint8)) for other in shares[1:])


def unit_of(forward_pass: Pass, name: str, kind: BlockKind) -> float:
    """Return a step's rounding unit. Only a step with projections can have a quantised kernel's."""
    return forward_pass.side.unit(name if kind in ("attention", "mlp", "mixer", "layer", *OPERANDS) else "")


def joined_blocks(blocks: list[Block]) -> list[Block]:
    """Return one block for each module, with the rows of every padded batch. They stay in the order that they ran."""
    groups: dict[tuple[str, str, str | None], list[Block]] = defaultdict(list)
    for block in blocks:
        groups[block.name, block.kind, block.step].append(block)
    joined = [_one_of(group) for group in groups.values() if any(len(block.error) for block in group)]
    # A rotary probe may be judged on a later padded batch than its block, and it speaks first for that block.
    firsts = {name: at for at, (name, *_) in reversed(list(enumerate(groups)))}
    places = {key: firsts[key[0]] - 0.5 if key[1] == "rotary" else at for at, key in enumerate(groups)}
    return sorted(joined, key=lambda block: places[block.name, block.kind, block.step])


def _one_of(group: list[Block]) -> Block:
    rows = [np.concatenate(values) for values in zip(*(vars(block.rows).values() for block in group), strict=True)]
    order = np.lexsort((rows[1], rows[0]))

    def join(field: str) -> np.ndarray:
        return np.concatenate([getattr(block, field) for block in group])[order]

    return replace(
        group[0],
        rows=Rows(*(values[order] for values in rows)),
        error=join("error"),
        floor=join("floor"),
        gain=join("gain"),
        rank=max(group, key=lambda block: block.error.max(initial=0)).rank,
    )
