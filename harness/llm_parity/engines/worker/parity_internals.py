"""Finds out what one rank computes with.

Loaded weights may be packed, quantised or freed, so each matrix is asked instead: it is fed rows of random signs, which
every dtype holds exactly, and its answer is compared with what the file's tensor would give.
"""

from __future__ import annotations

import json
import math
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch
from parity_errors import NotApplicableError, in_words
from parity_histogram import histogram_of
from parity_host import Host, unwrapped
from safetensors.torch import save_file

_PROBE_ROWS = 8
_EXPERT_ROWS = 4
_ROTATED_HEADS = 2
_SAMPLE_BATCHES, _SAMPLE_OUTPUTS = (4, 48), 128


class _Audit:
    """Each method gives what goes into the index, where tensors are named."""

    def __init__(self, host: Host, adapter: int | None, positions: list[int], ranks: int) -> None:
        self._host, self._adapter, self._is_sharded = host, adapter, ranks > 1
        self.tensors = {"positions": torch.tensor(positions)}

    def _kept(self, values: torch.Tensor) -> str:
        key = str(len(self.tensors))
        self.tensors[key] = values.detach().float().cpu().contiguous().clone()
        return key

    def _on_device(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._host.device, self._host.dtype, copy=True).contiguous()

    def matrix(self, module: Any, picked: int = 0, stored: bool = False) -> list[dict[str, Any]]:
        """`picked` more rows each pick out one column. `stored` asks the parameter, and not the layer's kernel."""
        first, end, width = self._host.columns(module)
        size = _probe_size(unwrapped(module))
        if (probe := f"signs{width}x{size}") not in self.tensors:
            self.tensors[probe] = size * torch.cat([_signs(_PROBE_ROWS, width), _picking(picked, width)])
        rows = self._on_device(self.tensors[probe][:, first:end])
        response = _by_parameter(module, rows) if stored else self._host.multiply(module, rows, self._adapter)
        shares = [] if response is None else self._host.shares(module, response)
        place = {"columns": [first, end], "probe": probe}
        return [{"first_row": share.first_row, "response": self._kept(share.response), **place} for share in shares]

    def sample(self, module: Any) -> list[dict[str, Any]]:
        """Rows like a model's own, in a small batch and in a large one, since a kernel may choose its way by that."""
        first, end, width = self._host.columns(module)
        size, answers = _probe_size(unwrapped(module), steps=32), []
        for count in _SAMPLE_BATCHES:
            if (probe := f"sample{width}x{count}x{size}") not in self.tensors:
                self.tensors[probe] = size * _sample_rows(count, width)
            response = self._host.multiply(module, self._on_device(self.tensors[probe][:, first:end]), None)
            for share in [] if response is None else self._host.shares(module, response)[:1]:
                kept = self._kept(share.response[:, :_SAMPLE_OUTPUTS])
                answers.append(
                    {"first_row": share.first_row, "response": kept, "columns": [first, end], "probe": probe}
                )
        return answers

    def bias(self, module: Any) -> list[dict[str, Any]]:
        shares = self._host.shares(module, unwrapped(module).bias)
        return [{"first_row": share.first_row, "response": self._kept(share.response)} for share in shares]

    def values(self, module: Any, leaf: str, count: int) -> list[dict[str, Any]]:
        values = getattr(unwrapped(module), leaf).flatten()
        if len(values) != count and self._is_sharded:
            raise NotApplicableError("each rank holds a share of it, of which the place is not known")
        if len(values) != count:
            raise ValueError(f"{leaf} has {len(values)} values, and the files have {count}")
        return [{"first_row": 0, "response": self._kept(values)}]

    def histogram(self, holder: Any) -> list[dict[str, Any]]:
        tensors = self._host.expert_tensors(holder)
        if not tensors or any(values.element_size() == 1 or not values.is_floating_point() for values in tensors):
            raise NotApplicableError("the experts are quantised")
        key = str(len(self.tensors))
        self.tensors[key] = histogram_of(tensors, self._host.dtype)
        return [{"counts": key}]

    def experts(self, holder: Any, count: int, width: int) -> list[dict[str, Any]]:
        """All get the same rows, so that one which stands in another's place is known by its answer."""
        rows = _signs(_EXPERT_ROWS, width).repeat(count, 1)
        chosen = torch.arange(count).repeat_interleave(_EXPERT_ROWS)
        response = self._host.ask_experts(holder, self._on_device(rows), chosen.to(self._host.device))
        return [{"rows": self._kept(rows), "response": self._kept(response)}]

    def rotary(self, rotary: Any, heads: int) -> list[dict[str, Any]]:
        """In the shape that the model gives it, since a kernel may be right for one shape only."""
        positions = self.tensors["positions"].to(self._host.device)
        shape = (len(positions), min(heads, _ROTATED_HEADS)) if heads else (len(positions),)
        before = torch.randn(*shape, rotary.head_size, generator=torch.Generator().manual_seed(0))
        after, _ = rotary(positions, self._on_device(before), self._on_device(before))
        return [{"before": self._kept(self._on_device(before)), "after": self._kept(after)}]


def _probe_size(layer: Any, steps: int = 8) -> float:
    """A layer that rounds its input by a fixed scale might round ones to zero, or cut them off."""
    scale = getattr(layer, "input_scale", None)
    step = float(scale.max()) if isinstance(scale, torch.Tensor) else 0.0
    return 2.0 ** math.ceil(math.log2(steps * step)) if 0 < step < 1e3 else 1.0


def _signs(count: int, width: int) -> torch.Tensor:
    return (2 * torch.randint(2, (count, width), generator=torch.Generator().manual_seed(width)) - 1).float()


def _sample_rows(count: int, width: int) -> torch.Tensor:
    """Each has a size of its own. Half have an outlier, which makes rounding coarse, and half fill the whole range."""
    generator = torch.Generator().manual_seed(count)
    rows = torch.randn(count, width, generator=generator)
    rows[:, 0] = 6
    rows[::2] = 4 * torch.rand(rows[::2].shape, generator=generator) - 2
    return (rows * (0.5 + torch.rand(count, 1, generator=generator))).bfloat16().float()


def _picking(count: int, width: int) -> torch.Tensor:
    return torch.nn.functional.one_hot(torch.linspace(0, width - 1, count).long(), width).float()


def _by_parameter(module: Any, rows: torch.Tensor) -> torch.Tensor | None:
    """None where it was packed in place, or freed."""
    weight = getattr(unwrapped(module), "weight", None)
    if weight is None or weight.dtype != rows.dtype or weight.shape[1:] != rows.shape[1:]:
        return None
    return rows @ weight.T


def probe_internals(
    host: Host, folder: str, questions: list[dict[str, Any]], positions: list[int], adapter: int | None, ranks: int
) -> None:
    """Each question gets its answers, or the reason why it does not apply, or the error with which it failed."""
    audit, rotaries = _Audit(host, adapter, positions, ranks), set()
    replies: list[dict[str, Any]] = []
    for question in questions:
        try:
            module = host.model.get_submodule(question["module"])
            ask = partial(getattr(audit, question["kind"]), module, **question.get("details", {}))
            replies.append({"answers": [] if module in rotaries else ask()})
            rotaries |= {module} if question["kind"] == "rotary" else set()  # Layers with equal settings share one.
        except NotApplicableError as reason:
            replies.append({"not_applicable": str(reason)})
        except Exception as error:
            traceback.print_exc()
            replies.append({"failed": in_words(error)})
    save_file(audit.tensors, Path(folder) / f"internals{host.rank}.safetensors")
    (Path(folder) / f"internals{host.rank}.json").write_text(json.dumps({"rank": host.rank, "replies": replies}))
