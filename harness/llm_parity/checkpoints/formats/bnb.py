"""Saved bitsandbytes checkpoints, laid out as transformers saves them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.bnb_library import functional
from llm_parity.checkpoints.checkpoint import CONFIG, Checkpoint
from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.weights import is_projection, is_transposed
from llm_parity.checkpoints.writer import copy_small_files, write_json, write_tensors
from llm_parity.errors import InputError

if TYPE_CHECKING:
    import torch

    Quantiser = Callable[[str, torch.Tensor], dict[str, torch.Tensor]]


def write_nf4(model: Checkpoint, folder: Path, double: bool = True) -> None:
    """Write NF4, doubly quantised by default, as QLoRA and in-flight quantisation are."""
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


def _left_unquantised(layout: Layout) -> list[str]:
    """Return the modules to list as skipped.

    Loaders take every linear module but the head for quantised, unless the config says otherwise.
    """
    routers = {mixture.router.rpartition(".")[2] for mixture in layout.mixtures.values()}
    towers = {tower.rpartition(".")[2] for tower in layout.towers}
    outside = {
        name.removesuffix(".weight")
        for name, shape in layout.expected.items()
        if len(shape) == 2 and layout.layer_of(name) is None and not layout.is_in_tower(name)
        if name != layout.embedding_tensor and layout.module_name(name) != name
    }
    others = sorted(routers | towers | outside)
    return [layout.head, *others] if others else []


def _write(model: Checkpoint, folder: Path, quantise: Quantiser, settings: dict[str, Any]) -> None:
    from transformers import BitsAndBytesConfig

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name in model.tensors:
            tensor = model.read(name)
            if not is_projection(model, name):
                yield name, tensor
            else:
                yield from quantise(name, (tensor.T if is_transposed(model, name) else tensor).contiguous()).items()

    if (layout := model.layout) is None:
        raise InputError(f"transformers does not know the layers of {model.source}, so none can be quantised.")
    if skipped := _left_unquantised(layout):
        settings = {**settings, "llm_int8_skip_modules": skipped}
    copy_small_files(model, folder)
    write_json(folder / CONFIG, {**model.config, "quantization_config": BitsAndBytesConfig(**settings).to_dict()})
    write_tensors(folder, tensors())
