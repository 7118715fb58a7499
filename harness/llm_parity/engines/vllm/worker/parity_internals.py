"""Finds out what one rank computes with.

Loaded weights may be packed, quantised or freed, so each layer is asked instead: it is fed rows of random signs, which
every dtype holds exactly, and its answer is compared with what the file's tensor would give.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

_PROBE_ROWS = 8


class _Audit:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.tensors: dict[str, torch.Tensor] = {}
        self.items: list[dict[str, Any]] = []

    def _signs(self, width: int) -> torch.Tensor:
        if f"signs{width}" not in self.tensors:
            bits = torch.randint(2, (_PROBE_ROWS, width), generator=torch.Generator().manual_seed(width))
            self.tensors[f"signs{width}"] = (2 * bits - 1).float()
        return self.tensors[f"signs{width}"].to(self._device, self._dtype)

    def _add(self, module: str, parameter: str, values: torch.Tensor, start: int = 0, **more: Any) -> None:
        key = str(len(self.items))
        self.tensors[key] = values.detach().float().cpu().contiguous().clone()
        place = {"rows": [start, start + values.shape[-1]], "columns": None, "probe": None, "piece": 0, "offset": 0}
        self.items.append({"key": key, "module": module, "parameter": parameter, **place, **more})

    def linear(self, name: str, layer: Any) -> None:
        rank, ranks = getattr(layer, "tp_rank", 0), getattr(layer, "tp_size", 1)
        width = getattr(layer, "input_size_per_partition", layer.input_size)
        first = rank * width if width < layer.input_size else 0
        signs = self._signs(layer.input_size)[:, first : first + width].contiguous()
        response = layer.quant_method.apply(layer, signs, None)
        wholes = list(getattr(layer, "output_sizes", [layer.output_size]))
        if hasattr(layer, "total_num_kv_heads"):  # Ranks share key and value heads where there are too few.
            wholes[1:] = [size // layer.num_kv_head_replicas for size in wholes[1:]]
        sizes = getattr(layer, "output_partition_sizes", wholes)
        for piece, (size, whole) in enumerate(zip(sizes, wholes, strict=True)):
            local, start = slice(sum(sizes[:piece]), sum(sizes[: piece + 1])), rank * (whole // size) // ranks * size
            place = {"piece": piece, "offset": sum(wholes[:piece])}
            columns = {"columns": [first, first + width], "probe": f"signs{layer.input_size}"}
            self._add(name, "weight", response[:, local], start, **place, **columns)
            if layer.bias is not None:
                self._add(name, "bias", layer.bias[local], start, **place)

    def embedding(self, name: str, layer: Any, is_head: bool) -> None:
        start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        signs = self._signs(layer.embedding_dim)
        if is_head:
            response = layer.quant_method.apply(layer, signs, None)
        else:
            response = torch.cat([signs.float() @ rows.float().T for rows in layer.weight.split(4096)], 1)
        self._add(name, "weight", response[:, : end - start], start, probe=f"signs{layer.embedding_dim}")

    def plain(self, name: str, module: torch.nn.Module) -> None:
        for parameter, values in module.named_parameters(recurse=False):
            if values.ndim == 1 and parameter in ("weight", "bias"):
                self._add(name, parameter, values)
            elif isinstance(module, torch.nn.Embedding):
                signs = self._signs(values.shape[1]).float()
                self._add(name, parameter, signs @ values.float().T, probe=f"signs{values.shape[1]}")

    def rotary(self, name: str, rotary: Any, positions: torch.Tensor) -> None:
        before = torch.randn(len(positions), rotary.head_size, generator=torch.Generator().manual_seed(0))
        before = before.to(self._device, self._dtype)
        after, _ = rotary(positions.to(self._device), before.clone(), before.clone())
        self.tensors |= {f"{name}:before": before.float().cpu().clone(), f"{name}:after": after.float().cpu()}


def probe_internals(runner: Any, rank: int, folder: Path, positions: list[int]) -> None:
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

    audit, rotated, seen = _Audit(runner.model_config.dtype, runner.device), [], set()
    audit.tensors["positions"] = torch.tensor(positions)
    for path, module in runner.get_model().named_modules():
        name = path.replace(".base_layer", "")
        if isinstance(module, LinearBase):
            audit.linear(name, module)
        elif isinstance(module, VocabParallelEmbedding):
            audit.embedding(name, module, isinstance(module, ParallelLMHead))
        else:
            audit.plain(name, module)
        rotary = getattr(module, "rotary_emb", None)
        if rotary is not None and id(rotary) not in seen:  # Layers with equal settings share one.
            seen.add(id(rotary))
            audit.rotary(name, rotary, audit.tensors["positions"])
            rotated.append(name)
    save_file(audit.tensors, folder / f"internals{rank}.safetensors")
    (folder / f"internals{rank}.json").write_text(json.dumps({"rank": rank, "weights": audit.items, "rotary": rotated}))
