"""The same tensors in other files."""

from pathlib import Path

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.writer import SHARD_BYTES, copy_small_files, stored_tensors, write_tensors


def write_safetensors(model: Checkpoint, folder: Path) -> None:
    copy_small_files(model, folder)
    write_tensors(folder, stored_tensors(model))


def write_sharded(model: Checkpoint, folder: Path) -> None:
    copy_small_files(model, folder)
    third = sum(info.nbytes for info in model.tensors.values()) / 3
    write_tensors(folder, stored_tensors(model), shard_bytes=min(third, SHARD_BYTES))


def write_bin(model: Checkpoint, folder: Path) -> None:
    copy_small_files(model, folder)
    write_tensors(folder, stored_tensors(model), "pytorch_model.bin")
