"""The truth's output of some modules, for an engine to use in place of its own."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from llm_parity.checkpoints.families import Family
from llm_parity.records.case import Workload
from llm_parity.records.trace import Completion, Tap
from llm_parity.reference.models.batch import sequences_of
from llm_parity.reference.models.forward import Forward
from llm_parity.reference.models.reference import Reference, computing


class _Collector:
    def __init__(self, family: Family, modules: list[str], rows: dict[str, list[torch.Tensor]]) -> None:
        self._family, self._modules, self._rows = family, modules, rows
        self._owner = family.embedding

    def _keep(self, module: str, tap: Tap, values: torch.Tensor) -> None:
        if module in self._modules:
            self._rows[tap.key].append(values.float().cpu())

    def before_layer(self, layer: int, passes: list[Forward]) -> None:
        # The embedding and the residual sums are no modules in the engine. They are the stream that the next norm gets.
        self._truth, prefix = passes[0], f"{self._family.layers}.{layer}"
        self._keep(self._owner, Tap(f"{prefix}.{self._family.attention.norm}", "stream"), self._truth.stream)
        self._owner = prefix

    def after_sublayer(self, layer: int, outputs: dict[str, torch.Tensor]) -> None:
        for name, values in outputs.items():
            self._keep(f"{self._owner}.{name}", Tap(f"{self._owner}.{name}"), values)
        if self._family.attention.block in outputs:
            self._keep(self._owner, Tap(f"{self._owner}.{self._family.mlp.norm}", "stream"), self._truth.stream)

    def finish(self, passes: list[Forward]) -> None:
        norm, stream = self._family.final_norm, passes[0].stream
        self._keep(self._owner, Tap(norm, "stream"), stream)
        self._keep(norm, Tap(norm), passes[0].side.module(norm)(stream))


def write_outputs(
    reference: Reference, workload: Workload, completions: list[Completion], modules: list[str], path: Path
) -> None:
    rows: dict[str, list[torch.Tensor]] = defaultdict(list)
    family = reference.spec.family
    assert family is not None
    with computing():
        for adapter, batch in reference.batches(workload, sequences_of(workload, completions)):
            reference.variant(adapter).run(batch, [_Collector(family, modules, rows)], twin=False)
            rows["rows"].append(torch.from_numpy(np.stack([batch.rows.request, batch.rows.position], 1)))
    save_file({key: torch.cat(parts) for key, parts in rows.items()}, path)
