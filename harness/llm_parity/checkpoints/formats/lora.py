"""A seeded LoRA adapter with a real effect. A fresh one has none, since its B is zero."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint
from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.errors import InputError

if TYPE_CHECKING:
    import torch

RANK, ALPHA = 8, 16


def seeded_pair(name: str, weight: torch.Tensor, seed: int) -> dict[str, torch.Tensor]:
    """Return a and B for a weight of shape (out, in), such that the adapter changes it by 10% of its size."""
    import zlib

    import torch

    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    down = torch.randn(RANK, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
    up = torch.randn(weight.shape[0], RANK, generator=generator)
    up *= 0.1 * weight.float().norm() / (up.norm() * ALPHA / RANK)
    return {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}


def _adapted(layout: Layout) -> list[str]:
    """Return the matrices to adapt.

    Engines and PEFT each treat experts and mixers in their own way, so those are left out where there are others.
    """
    names = [name for name in layout.expected if name in layout.projections and name not in layout.converted]
    kinds = ("attention",) if layout.mixtures else ("attention", "mlp", "projection")
    return [name for name in names if layout.blocks.get(layout.block_of(name)) in kinds] or names


def write(model: Checkpoint, folder: Path, seed: int) -> None:
    layout = model.layout
    names = [name for name in _adapted(layout) if name in model.tensors] if layout else []
    if layout is None or not names:
        raise InputError(f"{model.source} has no linear layers to adapt. Give an adapter of your own with --adapter.")
    weights = FileWeights(model)
    modules = [layout.module_name(name).removesuffix(".weight") for name in names]
    tensors: dict[str, torch.Tensor] = {}
    for name, module in zip(names, modules, strict=True):
        weight = weights.get(name)
        assert weight is not None
        flip = name in layout.transposed and not weights.quantisation(name)
        tensors |= seeded_pair(module, weight.T if flip else weight, seed)
    write_tensors(folder, tensors.items(), "adapter_model.safetensors", shard_bytes=float("inf"))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.source,
        "r": RANK,
        "lora_alpha": ALPHA,
        "fan_in_fan_out": bool(layout.transposed),
        "target_modules": sorted({module.rpartition(".")[2] for module in modules}),
    }
    write_json(folder / ADAPTER_CONFIG, config)
