"""Reads the table of contents of a weight file, and single tensors from it. No pickled code ever runs."""

from __future__ import annotations

import functools
import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.errors import InputError, describe

if TYPE_CHECKING:
    import torch

_HEADER_LIMIT = 100_000_000  # The format's own limit.
_AGAIN = "Download or export it again."
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "U8": "uint8", "I8": "int8"}
DTYPES |= {"I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BOOL": "bool"}
_BYTES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class TensorInfo:
    file: str
    key: str
    """The name in the file."""
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * _BYTES.get(self.dtype, 1)


def refuse_pointer(path: Path) -> bytes:
    """Refuse a Git LFS pointer, and return the file's first bytes."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_AGAIN}") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return start


def list_tensors(path: Path) -> dict[str, TensorInfo]:
    start = refuse_pointer(path)
    if path.suffix != ".safetensors":
        return {
            key: TensorInfo(path.name, key, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for key, tensor in _unpickle(path).items()
        }
    size, length = path.stat().st_size, int.from_bytes(start[:8], "little")
    if size < 10 or length > min(size - 8, _HEADER_LIMIT):
        raise InputError(f"{path} is truncated or is not a safetensors file: its header does not fit in it. {_AGAIN}")
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(8 + length)[8:])
        header.pop("__metadata__", None)
        end = 8 + length + max((item["data_offsets"][1] for item in header.values()), default=0)
        tensors = {
            key: TensorInfo(path.name, key, DTYPES.get(item["dtype"], item["dtype"]), tuple(map(int, item["shape"])))
            for key, item in header.items()
        }
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InputError(f"{path} has a broken safetensors header. {_AGAIN}") from None
    if size != end:
        state = "truncated" if size < end else "too long"
        raise InputError(f"{path} is {state}: it has {size:,} bytes, and its header describes {end:,}. {_AGAIN}")
    return tensors


def read_tensor(folder: Path, info: TensorInfo) -> torch.Tensor:
    path = folder / info.file
    if path.suffix != ".safetensors":
        return _unpickle(path)[info.key]
    return _open_once(path, _stamp(path)).get_tensor(info.key)


def _stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@functools.lru_cache(maxsize=8)
def _open_once(path: Path, stamp: tuple[int, ...]) -> Any:
    """Read and not mapped, so that the pages go when the tensor does."""
    from safetensors import safe_open

    return safe_open(path, "pt", backend="pread")


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    return _unpickle_once(path, _stamp(path))


@functools.lru_cache(maxsize=4)
def _unpickle_once(path: Path, stamp: tuple[int, ...]) -> dict[str, torch.Tensor]:
    import pickle

    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, or is damaged. Loading it could run code, so it is refused "
            "(weights_only). Export the weights as safetensors."
        ) from None
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged ({describe(error, 120)}). {_AGAIN}") from None
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise InputError(f"{path} is not a plain table of tensors. Export it with save_pretrained.")
    return content
