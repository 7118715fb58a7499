"""A seeded LoRA adapter with a real effect. A fresh one has none, since its B is zero."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint
from llm_parity.checkpoints.weights import FileWeights, is_projection
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.errors import InputError

if TYPE_CHECKING:
    import torch

RANK, ALPHA = 8, 16


def seeded_pair(name: str, weight: torch.Tensor, seed: int) -> dict[str, torch.Tensor]:
    """A and B for a weight of shape (out, in), such that the adapter changes it by 10% of its size."""
    import zlib

    import torch

    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    down = torch.randn(RANK, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
    up = torch.randn(weight.shape[0], RANK, generator=generator)
    up *= 0.1 * weight.float().norm() / (up.norm() * ALPHA / RANK)
    return {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}


def write(model: Checkpoint, folder: Path, seed: int) -> None:
    names = [name for name in model.tensors if is_projection(model, name) and ".experts." not in name]
    if not names:
        raise InputError(f"{model.source} has no linear layers to adapt. Give an adapter of your own with --adapter.")
    transposed = model.family is not None and model.family.transposed
    weights = FileWeights(model)
    tensors: dict[str, torch.Tensor] = {}
    for name in names:
        weight = weights.get(name)
        assert weight is not None
        flip = transposed and not weights.quantisation(name)
        tensors |= seeded_pair(name.removesuffix(".weight"), weight.T if flip else weight, seed)
    write_tensors(folder, tensors.items(), "adapter_model.safetensors", shard_bytes=float("inf"))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.source,
        "r": RANK,
        "lora_alpha": ALPHA,
        "fan_in_fan_out": transposed,
        "target_modules": sorted({name.split(".")[-2] for name in names}),
    }
    write_json(folder / ADAPTER_CONFIG, config)
