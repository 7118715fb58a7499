"""What an engine computes with, as its probes showed, and how a capture keeps that."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_INDEX, _TENSORS = "internals.json", "internals.safetensors"


@dataclass(frozen=True)
class WeightProbe:
    """How part of one tensor answers a fixed input, or the values themselves for a vector."""

    tensor: str
    rank: int
    response: torch.Tensor
    rows: tuple[int, int]
    columns: tuple[int, int] | None = None
    probe: torch.Tensor | None = None
    fused: tuple[str, int] | None = None
    """For checkpoints that keep this tensor joined to others: the joined tensor, and the row where it starts."""
    adapter: int | None = None
    """Where the response is only what this adapter adds."""
    exact: int = 0
    """How many of the response's last rows are the tensor's own values, with no sum in between."""


@dataclass(frozen=True)
class ExpertProbe:
    """One rank's share of how a layer's experts answer some rows. Each expert gets the same, in order."""

    module: str
    rows: torch.Tensor
    response: torch.Tensor


@dataclass(frozen=True)
class ExpertValues:
    """How often each value occurs in one rank's share of a layer's experts. No packing or sharding changes the sum."""

    module: str
    counts: torch.Tensor


@dataclass(frozen=True)
class RotaryProbe:
    """One query head before and after a layer's rotary embedding."""

    module: str
    positions: torch.Tensor
    before: torch.Tensor
    after: torch.Tensor


@dataclass(frozen=True)
class Internals:
    weights: list[WeightProbe]
    rotary: list[RotaryProbe]
    experts: list[ExpertProbe] = field(default_factory=list)
    histograms: list[ExpertValues] = field(default_factory=list)


def save(internals: Internals, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    tensors: dict[str, torch.Tensor] = {}
    names: dict[int, str] = {}  # Many probes share one input.

    def stored(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        name = names.setdefault(id(value), str(len(names)))
        tensors[name] = value.contiguous().clone()
        return {"tensor": name}

    index = {
        kind: [{name: stored(value) for name, value in vars(probe).items()} for probe in probes]
        for kind, probes in vars(internals).items()
    }
    save_file(tensors, folder / _TENSORS)
    (folder / _INDEX).write_text(json.dumps(index))


def load(folder: Path) -> Internals | None:
    from safetensors.torch import load_file

    if not (folder / _INDEX).is_file():
        return None
    index, tensors = json.loads((folder / _INDEX).read_text()), load_file(folder / _TENSORS)

    def fields(probe: dict[str, Any]) -> dict[str, Any]:
        return {name: tensors[value["tensor"]] if isinstance(value, dict) else value for name, value in probe.items()}

    weights = [WeightProbe(**fields(probe)) for probe in index["weights"]]
    experts = [ExpertProbe(**fields(probe)) for probe in index.get("experts", [])]
    histograms = [ExpertValues(**fields(probe)) for probe in index.get("histograms", [])]
    return Internals(weights, [RotaryProbe(**fields(probe)) for probe in index["rotary"]], experts, histograms)
