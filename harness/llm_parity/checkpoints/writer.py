"""Writes a checkpoint shard by shard, so that only one shard is ever in memory."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

SHARD_BYTES = 2 * 10**9


def stored_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors under the names that they have in the files."""
    return ((info.key, checkpoint.read(name)) for name, info in checkpoint.tensors.items())


def copy_small_files(checkpoint: Checkpoint, folder: Path) -> None:
    for name in (*checkpoint.small_files, *checkpoint.module_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(
    folder: Path,
    tensors: Iterable[tuple[str, torch.Tensor]],
    file: str = "model.safetensors",
    shard_bytes: float = SHARD_BYTES,
) -> None:
    import torch
    from safetensors.torch import save_file

    stem, _, suffix = file.rpartition(".")
    shards: list[list[str]] = []
    total = 0
    for shard in _shards(tensors, shard_bytes):
        path = folder / f"{len(shards)}.partial"
        if suffix == "bin":
            torch.save(shard, path)
        else:
            save_file(shard, path, metadata={"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = file if len(shards) == 1 else f"{stem}-{number + 1:05}-of-{len(shards):05}.{suffix}"
        (folder / f"{number}.partial").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        write_json(folder / f"{file}.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})


def _shards(tensors: Iterable[tuple[str, torch.Tensor]], most: float) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size, last = 0, ""
    for key, tensor in tensors:
        # A quantised weight stays with its state: loaders look for both in one file.
        module = key.split(".weight")[0].removesuffix(".SCB")
        if shard and size + tensor.nbytes > most and module != last:
            yield shard
            shard, size = {}, 0
        shard[key] = tensor.contiguous().clone()
        size, last = size + tensor.nbytes, module
    yield shard
