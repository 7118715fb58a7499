"""Saved bitsandbytes checkpoints, laid out as transformers saves them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.bnb_library import functional
from llm_parity.checkpoints.checkpoint import CONFIG, Checkpoint
from llm_parity.checkpoints.weights import is_projection
from llm_parity.checkpoints.writer import copy_small_files, write_json, write_tensors

if TYPE_CHECKING:
    import torch

    Quantiser = Callable[[str, torch.Tensor], dict[str, torch.Tensor]]


def write_nf4(model: Checkpoint, folder: Path, double: bool = True) -> None:
    """Doubly quantised by default, as QLoRA and in-flight quantisation are."""
    settings = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": double,
        "bnb_4bit_compute_dtype": "bfloat16",
    }
    _write(model, folder, partial(_nf4, double=double), settings)


def write_int8(model: Checkpoint, folder: Path) -> None:
    _write(model, folder, _int8, {"load_in_8bit": True})


def _nf4(name: str, weight: torch.Tensor, double: bool) -> dict[str, torch.Tensor]:
    packed, state = functional().quantize_4bit(weight, quant_type="nf4", compress_statistics=double)
    return {name: packed} | {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}


def _int8(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    import torch

    values, scales, _ = functional().int8_vectorwise_quant(weight.half())
    module = name.removesuffix(".weight")
    return {name: values, f"{module}.SCB": scales, f"{module}.weight_format": torch.tensor(0, dtype=torch.uint8)}


def _write(model: Checkpoint, folder: Path, quantise: Quantiser, settings: dict[str, Any]) -> None:
    from transformers import BitsAndBytesConfig

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name in model.tensors:
            tensor = model.read(name)
            if not is_projection(model, name):
                yield name, tensor
            else:
                transposed = model.family is not None and model.family.transposed
                yield from quantise(name, (tensor.T if transposed else tensor).contiguous()).items()

    if model.family and model.family.router:
        settings = {**settings, "llm_int8_skip_modules": [model.family.head, model.family.router]}
    copy_small_files(model, folder)
    write_json(folder / CONFIG, {**model.config, "quantization_config": BitsAndBytesConfig(**settings).to_dict()})
    write_tensors(folder, tensors())
