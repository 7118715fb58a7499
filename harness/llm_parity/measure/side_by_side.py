"""Runs copies of a model beside their original. Each block of a copy gets the original's input, and errs by itself."""

import contextlib
from collections import defaultdict

import torch

from llm_parity.checkpoints.layout import Layout
from llm_parity.records.trace import Tap
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, Pass
from llm_parity.reference.models.taps import watching


class SideBySide:
    """In each padded batch the original's pass goes first. The copies' passes that are fed follow it."""

    feeds = True

    def __init__(self, original: LayerwiseModel, rotations: dict[LayerwiseModel, torch.Tensor] | None = None) -> None:
        """A copy with a rotation has the original's stream times that."""
        self._original, self._rotations = original, rotations or {}
        self._layout: Layout = original.layout
        self._led: dict[tuple[PaddedBatch, str], torch.Tensor] = {}
        self._misses: dict[tuple[LayerwiseModel, str], list[torch.Tensor]] = defaultdict(list)
        self._sizes: dict[Tap, list[torch.Tensor]] = defaultdict(list)

    def watch(self, side: LayerwiseModel) -> contextlib.AbstractContextManager[None]:
        layers = map(self._layout.layer, range(self._layout.depth))
        ends = [tap for layer in layers for tap in (Tap(layer, "input"), Tap(layer))]
        return watching(side, [*ends, *map(Tap, self._layout.main_blocks)], self._see)

    def _see(self, forward_pass: Pass, tap: Tap, reference_rows: torch.Tensor) -> torch.Tensor | None:
        key = forward_pass.padded, tap.key.removeprefix(self._layout.layer(self._layout.layer_of(tap.module) or 0))
        if forward_pass.side is self._original:
            self._led[key] = reference_rows  # In place of the last layer's.
            self._sizes[tap].append(reference_rows.norm(dim=1))
            return None
        if not forward_pass.is_fed:
            return None
        wanted = (
            self._led[key] @ self._rotations[forward_pass.side]
            if forward_pass.side in self._rotations
            else self._led[key]
        )
        if tap.part == "output":
            self._misses[forward_pass.side, tap.module].append(
                (reference_rows - wanted).norm(dim=1).nan_to_num(1e30, 1e30)
            )
        return wanted

    def errors(self, copy: LayerwiseModel, of_stream: bool = False) -> dict[str, float]:
        """Return the median error over rows, relative to the block's output or to the stream after its layer.

        A layer's own name stands for what it does beside its blocks.
        """
        by_block = {}
        for (side, name), misses in self._misses.items():
            if side is copy:
                whole = self._layout.layer(self._layout.layer_of(name) or 0) if of_stream else name
                by_block[name] = float(
                    (torch.cat(misses) / torch.cat(self._sizes[Tap(whole)]).clamp_min(1e-30)).median()
                )
        return by_block
