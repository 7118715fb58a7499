"""Replays an encoder or a vision tower. Each stage's output is scored, and the engine's then takes its place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from llm_parity.measure.scoring import compare_rows
from llm_parity.records.measurements import Block, Rows
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped

EngineRows = Callable[[str, int, torch.Size], torch.Tensor | None]
"""Takes a stage, how many of its rows this request has had, and the shape of the next. None where there are none."""
_UNRELATED = 0.5


class StageReplay:
    """For one request. The FP32 reference goes first, and the same-dtype reference's pass then gives the scores."""

    def __init__(self, request: int, stages: Iterable[str], engine_rows: EngineRows) -> None:
        self._request, self._stages, self._engine_rows = request, list(stages), engine_rows
        self._fp32_rows: dict[tuple[str, int], torch.Tensor] = {}
        self._unrelated: set[tuple[str, int]] = set()
        self._first_unseen: str | None = None
        self.row_counts: dict[str, int] = {}
        self.blocks: list[Block] = []

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        self.row_counts, self._first_unseen = {}, None
        with contextlib.ExitStack() as stack:
            for name in self._stages:
                stack.enter_context(wrapped(side.module(name), partial(self._around, side, name)))
            yield

    def _around(self, side: LayerwiseModel, name: str, forward: Callable[..., Any], /, *args: Any, **rest: Any) -> Any:
        output = forward(*args, **rest)
        values, start = first_tensor(output), self.row_counts.get(name, 0)
        rows = values.reshape(-1, values.shape[-1])
        self.row_counts[name] = start + len(rows)
        engine = self._engine_rows(name, start, rows.shape)
        if engine is None or engine.shape != rows.shape:
            self._first_unseen = self._first_unseen or name
            return output
        engine = engine.to(rows.device)
        if side.is_same_dtype:
            self._score(side, name, start, engine, rows)
        else:
            self._fp32_rows[name, start] = rows.clone()
            served, wanted = engine.flatten().to(rows), rows.flatten()
            if served @ wanted < _UNRELATED * served.norm() * wanted.norm():
                self._unrelated.add((name, start))
        # Rows that bear no relation may only be laid out otherwise. The next stage shows whether they are wrong.
        is_kept = (name, start) in self._unrelated
        return output if is_kept else with_first_tensor(output, engine.to(values, copy=True).view(values.shape))

    def _score(self, side: LayerwiseModel, name: str, start: int, engine: torch.Tensor, rounded: torch.Tensor) -> None:
        layout, count = side.layout, len(engine)
        scores = compare_rows(engine, self._fp32_rows.pop((name, start)), rounded)
        rows = Rows.unbatched(np.full(count, self._request), start + np.arange(count), np.zeros(count, bool))
        block = Block(name, layout.layer_of(name) or 0, layout.stages[name], rows, *scores, side.unit(name))
        if self._first_unseen:  # The error may come from any stage since then.
            tower = next((tower for tower in layout.towers if self._first_unseen.startswith(f"{tower}.")), name)
            block = replace(block, name=tower, kind="projection", step=name)
        self._first_unseen = None
        self.blocks.append(replace(block, is_unrelated=(name, start) in self._unrelated))
