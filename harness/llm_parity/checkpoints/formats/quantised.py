"""FP8, W8A8, W4A16, AWQ and GPTQ, by rounding to nearest. That tests an engine, and is no way to ship a model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.checkpoint import CONFIG, Checkpoint
from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.writer import copy_small_files, write_json, write_tensors

if TYPE_CHECKING:
    import torch

IN_4_BITS = ("w4a16", "awq", "gptq")
KINDS = ("fp8", "w8a8", *IN_4_BITS)
_GROUP_SIZES = (128, 64, 32)


def quantise(kind: str, weight: torch.Tensor, group: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Return the tensors that stand for a matrix, and the values that they are meant to decode to."""
    import torch

    def packed(codes: torch.Tensor, order: tuple[int, ...] = tuple(range(8))) -> torch.Tensor:
        nibbles = codes.to(torch.uint8).unflatten(1, (-1, 8))[..., order].flatten(1)
        return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)

    if kind in ("fp8", "w8a8"):
        top, dtype = (448, torch.float8_e4m3fn) if kind == "fp8" else (127, torch.int8)
        scales = weight.float().abs().amax(1, keepdim=True).clamp_min(1e-8) / top
        codes = (weight / scales).to(dtype) if kind == "fp8" else (weight / scales).round().to(dtype)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales
    groups = weight.float().unflatten(1, (-1, group))
    low, high = groups.amin(2).clamp_max(0), groups.amax(2).clamp_min(0)
    scales = ((high - low) / 15 if kind == "awq" else high.maximum(-low) / 7).clamp_min(1e-4)
    scales = scales.bfloat16().half()  # Both 16-bit dtypes hold these as they are.
    zeros = (-low / scales).round().clamp(0, 15) if kind == "awq" else torch.full_like(low, 8)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    values, codes = ((codes - zeros[..., None]) * scales[..., None]).flatten(1), codes.flatten(1)
    if kind == "w4a16":
        shape = torch.tensor(weight.shape)
        return {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": shape}, values
    if kind == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": packed(codes.T, order), "qzeros": packed(zeros.T, order), "scales": scales.T}, values
    index = torch.arange(weight.shape[1], dtype=torch.int32) // group
    return {"qweight": packed(codes).T, "qzeros": packed(zeros.T - 1), "scales": scales.T, "g_idx": index}, values


def group_size(layout: Layout) -> int | None:
    """Return the usual group size, or else the largest that divides every matrix."""
    shapes = [layout.expected[name] for name in layout.projections]
    fitting = (size for size in _GROUP_SIZES if all(inputs % size == outputs % 8 == 0 for outputs, inputs in shapes))
    return next(fitting, None)


def obstacle(kind: str, model: Checkpoint) -> str | None:
    layout = model.layout
    if layout is None or not layout.projections:
        return "transformers knows no linear layers in it"
    if layout.transposed:
        return "its layers are Conv1D modules, and this format is for linear ones"
    if kind in IN_4_BITS and group_size(layout) is None:
        return f"its matrices do not split into groups of {_GROUP_SIZES[-1]}"
    return None


def settings(kind: str, layout: Layout) -> dict[str, Any]:
    """Return its `quantization_config`."""
    matrices = (name for name, shape in layout.expected.items() if len(shape) == 2 and name.endswith(".weight"))
    others = {layout.head_tensor, *matrices} - layout.projections - {layout.embedding_tensor}
    left_out, group = sorted(name.removesuffix(".weight") for name in others), group_size(layout)
    if kind == "awq":
        awq = {"zero_point": True, "version": "gemm", "modules_to_not_convert": left_out}
        return {"quant_method": "awq", "bits": 4, "group_size": group} | awq
    if kind == "gptq":
        return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False}
    numbers = {"num_bits": 8, "type": "float" if kind == "fp8" else "int", "symmetric": True}
    scheme: dict[str, Any] = {
        "weights": numbers | {"strategy": "channel"},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    if kind == "w4a16":
        scheme = {"weights": numbers | {"num_bits": 4, "strategy": "group", "group_size": group}}
    return {
        "quant_method": "compressed-tensors",
        "format": {"fp8": "float-quantized", "w8a8": "int-quantized", "w4a16": "pack-quantized"}[kind],
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": left_out,
    }


def write(model: Checkpoint, folder: Path, kind: str) -> None:
    layout = model.layout
    assert layout is not None
    projections, group = layout.projections, group_size(layout) or 0

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name in model.tensors:
            if name not in projections:
                yield name, model.read(name)
                continue
            parts, _ = quantise(kind, model.read(name), group)
            yield from ((name.removesuffix("weight") + part, values) for part, values in parts.items())

    copy_small_files(model, folder)
    write_json(folder / CONFIG, {**model.config, "quantization_config": settings(kind, layout)})
    write_tensors(folder, tensors())
