"""The FP32 reference's output of some modules, for an engine to use in place of its own."""

import contextlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from llm_parity.measure.streams import layers_that_made, maker_name
from llm_parity.records.trace import Generated, Tap
from llm_parity.records.workload import Workload
from llm_parity.reference.models.batch import sequences_of
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.taps import watching


class _Collector:
    feeds = False

    def __init__(self, taps: list[Tap]) -> None:
        self._taps = taps
        self._padded_batches: dict[str, list[tuple[np.ndarray, torch.Tensor]]] = defaultdict(list)

    def watch(self, side: LayerwiseModel) -> contextlib.AbstractContextManager[None]:
        return watching(side, self._taps, self._see)

    def _see(self, forward_pass: Pass, tap: Tap, rows: torch.Tensor) -> None:
        self._padded_batches[tap.key].append((forward_pass.padded.rows, rows.float().cpu()))

    def in_order(self) -> dict[str, torch.Tensor]:
        return {
            key: torch.cat([rows for _, rows in padded_batches])[
                np.concatenate([places for places, _ in padded_batches]).argsort()
            ]
            for key, padded_batches in self._padded_batches.items()
        }


def write_outputs(
    reference: Reference,
    workload: Workload,
    completions: list[Generated],
    taps: list[Tap],
    modules: list[str],
    path: Path,
) -> None:
    """Write the reference's outputs, for the engine to use in place of its own.

    The embedding and the residual sums are no modules in the engine. They are the streams that they make.
    """
    rows: dict[str, list[torch.Tensor]] = defaultdict(list)
    layout = reference.spec.layout
    assert layout is not None
    chosen = [tap for tap, layer in layers_that_made(layout, taps).items() if maker_name(layout, layer) in modules]
    chosen += [tap for tap in taps if tap.part == "output" and tap.module in modules]
    with computing():
        for adapter, batch in reference.batches(workload, sequences_of(workload, completions)):
            variant, collector = reference.variant(adapter), _Collector(chosen)
            assert isinstance(variant, StreamedReference)
            variant.run(batch, collector, same_dtype=False)
            for key, values in collector.in_order().items():
                rows[key].append(values)
            rows["rows"].append(torch.from_numpy(np.stack([batch.rows.request, batch.rows.position], 1)))
    save_file({key: torch.cat(parts) for key, parts in rows.items()}, path)
