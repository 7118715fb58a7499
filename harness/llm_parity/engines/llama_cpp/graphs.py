"""Reads what the shim wrote: the graphs that ran, and whose rows each had."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llm_parity.engines.protocol import ProbeFailure


class Row(NamedTuple):
    slot: int
    position: int
    token: int
    has_logits: int


class Written(NamedTuple):
    """One tensor of one graph."""

    place: int
    """Among the graph's nodes."""
    origin: int
    """The place of the node whose rows it only picks, or else its own."""
    start: int
    """In the tap's file, in values."""
    values: int


@dataclass
class Graph:
    """One micro-batch."""

    rows: list[Row] = field(default_factory=list)
    tensors: dict[int, Written] = field(default_factory=dict)
    """By the number of the tap."""

    @property
    def logit_rows(self) -> list[Row]:
        return [row for row in self.rows if row.has_logits]


def values_of(folder: Path, tap: int) -> np.ndarray:
    return np.memmap(folder / f"{tap}.bin", np.float32, "r")


def read_graphs(folder: Path, tokens: int, positions: int) -> list[Graph]:
    """`tokens` and `positions` are the numbers of the taps that have those."""
    if not (log := folder / "log.jsonl").exists():
        raise ProbeFailure("the shim does not reach this build of llama.cpp, which may be linked statically")
    batches: list[tuple[list[Row], list[Graph]]] = []
    ends: dict[int, int] = defaultdict(int)
    for line in map(json.loads, log.read_text().splitlines()):
        if "batch" in line:
            batches.append(([Row(*row) for row in line["batch"]], []))
        elif not batches or line.get("graph") is False:
            raise ProbeFailure("this build of llama.cpp lays its tensors or batches out in a way that is not known")
        elif "graph" in line:
            batches[-1][1].append(Graph())
        else:
            tap, count = line["tap"], line["values"]
            batches[-1][1][-1].tensors[tap] = Written(line["place"], line["origin"], ends[tap], count)
            ends[tap] += count

    def indexes(graph: Graph, tap: int) -> list[int]:
        held = graph.tensors.get(tap)
        return values_of(folder, tap)[held.start : held.start + held.values].astype(int).tolist() if held else []

    def fits(graph: Graph, rows: list[Row]) -> bool:
        has_tokens = indexes(graph, tokens) == [row.token for row in rows]
        # M-RoPE has further axes after the first.
        return has_tokens and indexes(graph, positions)[: len(rows)] in ([], [row.position for row in rows])

    graphs = [graph for _, of_batch in batches for graph in of_batch]
    for split in _SPLITS:
        for rows, of_batch in batches:
            for graph in of_batch:
                graph.rows = split(rows, len(indexes(graph, tokens)))
                taken = set(graph.rows)
                rows = [row for row in rows if row not in taken]
        if all(fits(graph, graph.rows) for graph in graphs):
            return [graph for graph in graphs if graph.rows]  # One without tokens only moves the cache.
    raise ProbeFailure("a graph of llama.cpp has other tokens or positions than its batch")


def _in_order(waiting: list[Row], count: int) -> list[Row]:
    return waiting[:count]


def _in_equal_runs(waiting: list[Row], count: int, only_neighbours: bool) -> list[Row]:
    slots: list[int] = []
    for row in waiting:
        if row.slot not in slots and (not slots or not only_neighbours or row.slot == slots[-1] + 1):
            slots.append(row.slot)
    return [row for slot in slots for row in [row for row in waiting if row.slot == slot][: count // len(slots)]]


_SPLITS: tuple[Callable[[list[Row], int], list[Row]], ...] = (
    partial(_in_equal_runs, only_neighbours=True),
    _in_order,
    partial(_in_equal_runs, only_neighbours=False),
)
"""How a batch is cut into graphs: with a KV cache for each slot, with one for all, and with a recurrent state."""
