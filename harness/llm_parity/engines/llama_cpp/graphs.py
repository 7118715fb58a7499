"""Reads what the shim wrote: the graphs that ran, and whose rows each had."""

import json
from collections import defaultdict, deque
from dataclasses import dataclass, field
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


def values_of(folder: Path, tap: int, dtype: type[np.generic]) -> np.ndarray:
    return np.memmap(folder / f"{tap}.bin", dtype, "r")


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
        return values_of(folder, tap, np.int32)[held.start : held.start + held.values].tolist() if held else []

    for rows, graphs in batches:
        waiting: dict[int, deque[Row]] = defaultdict(deque)
        for row in rows:
            waiting[row.slot].append(row)
        for graph in graphs:
            graph.rows = _taken_from(waiting, indexes(graph, tokens), indexes(graph, positions))
    # A graph without tokens only moves the cache.
    return [graph for _, graphs in batches for graph in graphs if graph.rows]


def _taken_from(waiting: dict[int, deque[Row]], tokens: list[int], positions: list[int]) -> list[Row]:
    """A graph has some of the next rows of each slot, slot after slot."""
    rows: list[Row] = []
    for at, token in enumerate(tokens):
        slots = [rows[-1].slot, *waiting] if rows else list(waiting)
        nexts = (waiting[slot][0] for slot in slots if waiting[slot])
        row = next(
            (row for row in nexts if row.token == token and positions[at : at + 1] in ([], [row.position])), None
        )
        if row is None:
            raise ProbeFailure("a graph of llama.cpp has other tokens or positions than its batch")
        rows.append(waiting[row.slot].popleft())
    return rows
