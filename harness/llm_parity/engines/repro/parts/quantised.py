"""Quantised checkpoints, by the harness's own decoder."""

import json
import os
import platform
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from llm_parity.checkpoints.formats.quantised import quantise
from llm_parity.checkpoints.schemes.activations import may_saturate, rounded_rows, saturation
from llm_parity.checkpoints.schemes.decoding import decode
from llm_parity.checkpoints.schemes.keys import split
from llm_parity.checkpoints.schemes.scheme import Scheme

Matrices = dict[str, tuple[str, tuple[int, ...], Scheme]]
"""Each quantised tensor by its key, with its module, its shape and its scheme."""


def in_layers(*entries: tuple[str, str, tuple[int, ...], Scheme, list[str]]) -> Matrices:
    return {
        key.replace("*", layer): (module.replace("*", layer), shape, scheme)
        for key, module, shape, scheme, layers in entries
        for layer in layers
    }


def quantise_in_place(folder: str, file_format: str, matrices: Matrices, settings: dict[str, Any]) -> None:
    tensors = load_file(f"{folder}/model.safetensors")
    for key, (_, _, scheme) in matrices.items():
        parts, _ = quantise(file_format, tensors.pop(key), scheme.grid.columns if scheme.grid else 0)
        tensors |= {key.removesuffix("weight") + part: values.contiguous() for part, values in parts.items()}
    save_file(tensors, f"{folder}/quantised", {"format": "pt"})
    os.replace(f"{folder}/quantised", f"{folder}/model.safetensors")
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def load_decoded(
    folder: str,
    dtype: Any,
    files: list[str],
    matrices: Matrices,
    rounds_inputs: bool,
    auto: Any = AutoModelForCausalLM,
    trust_remote_code: bool = False,
) -> Any:
    """Return the model whose weights are the values that the files stand for."""
    parts: dict[str, dict[str | None, torch.Tensor]] = {}
    for file in files:
        for key, values in load_file(f"{folder}/{file}").items():
            tensor, part = split(key)
            parts.setdefault(tensor, {})[part] = values
    tensors = {key: stored[None] for key, stored in parts.items() if None in stored}
    tensors |= {key: decode(scheme, shape, parts[key]) for key, (_, shape, scheme) in matrices.items()}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    del config.quantization_config
    with torch.device("meta"):
        model_class = type(auto.from_config(config, trust_remote_code=trust_remote_code))
    model = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, attn_implementation="eager", use_kernels=False
    )
    for key, (module, _, scheme) in matrices.items():
        if rounds_inputs and scheme.activations:
            round_as_kernel(model.get_submodule(module), scheme, parts[key])
    return model


def round_as_kernel(layer: Any, scheme: Scheme, parts: dict[str | None, torch.Tensor]) -> None:
    how, multiply = scheme.activations, layer.forward
    assert how is not None
    if "input_scale" in parts:
        how = replace(how, scale=float(parts["input_scale"].max()), zero=float(parts.get("input_zero_point", 0)))
    if may_saturate(scheme) and "weight_scale" in parts and int8_kernel_saturates():
        row_scales = parts["weight_scale"].float().reshape(-1, 1)
        scheme = replace(scheme, activations=replace(how, saturates=True), row_scales=row_scales)

    def forward(rows: torch.Tensor) -> torch.Tensor:
        return (multiply(rounded_rows(how, rows)) + saturation(scheme, rows, layer.weight)).to(rows.dtype)

    layer.forward = forward


def int8_kernel_saturates() -> bool:
    """Return whether this is an x86 CPU without VNNI, where vLLM's int8 kernel cuts off sums that pass 16 bits."""
    is_x86_cpu = platform.machine() == "x86_64" and not torch.cuda.is_available()
    return is_x86_cpu and "vnni" not in Path("/proc/cpuinfo").read_text()
