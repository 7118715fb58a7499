"""Finds out what one rank computes with.

Loaded weights may be packed, quantised or freed, so each matrix is run instead: it is fed rows of random signs, which
every dtype holds exactly, and the harness compares its output with what the file's tensor would give.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..errors import NotApplicableError
from ..histogram import histogram_of
from .host import Host, unwrapped
from .messages import (
    CheckWeightProbes,
    CountExpertValues,
    MultiplyMatrix,
    MultiplySample,
    ProbeReply,
    ProbeWeights,
    RankWeights,
    ReadBias,
    ReadValues,
    Response,
    Rotate,
    RunExperts,
    WeightProbeRequest,
)
from .replies import reply_of

_PROBE_ROWS = 8
_EXPERT_ROWS = 4
_ROTATED_HEADS = 2
_SAMPLE_BATCHES, _SAMPLE_OUTPUTS = (4, 48), 128


def check_weight_probes(host: Host, call: CheckWeightProbes) -> list[ProbeReply[None]]:
    return [reply_of(partial(_require_applicable, host, request, call.ranks)) for request in call.requests]


def probe_weights(host: Host, call: ProbeWeights) -> RankWeights:
    prober = _Prober(host, call)
    replies = [reply_of(partial(prober.run, request)) for request in call.requests]
    file = f"rank{host.rank}.safetensors"
    save_file(prober.tensors, Path(call.folder) / file)
    return RankWeights(host.rank, file, replies)


def _require_applicable(host: Host, request: WeightProbeRequest, ranks: int) -> None:
    module = host.model.get_submodule(request.module)
    match request:
        case ReadValues() if ranks > 1 and getattr(unwrapped(module), request.leaf).numel() != request.count:
            raise NotApplicableError("each rank holds a shard of it, of which the place is not known")
        case ReadValues():
            host.inverse_of_loading(request.name_in_files, request.leaf)
        case RunExperts() if host.routes_in_kernel(module):
            raise NotApplicableError("its kernel chooses the experts itself")
        case CountExpertValues() if _are_quantised(host.expert_tensors(module)):
            raise NotApplicableError("the experts are quantised")


def _are_quantised(tensors: list[torch.Tensor]) -> bool:
    return not tensors or any(values.element_size() == 1 or not values.is_floating_point() for values in tensors)


class _Prober:
    """It collects the tensors that its responses name."""

    def __init__(self, host: Host, call: ProbeWeights) -> None:
        self._host, self._call = host, call
        self._probed_rotaries: set[Any] = set()
        self.tensors: dict[str, torch.Tensor] = {}

    def run(self, request: WeightProbeRequest) -> list[Response]:
        _require_applicable(self._host, request, self._call.ranks)
        module = self._host.model.get_submodule(request.module)
        match request:
            case MultiplyMatrix():
                return self._multiply_matrix(module, request)
            case MultiplySample():
                return self._multiply_sample(module)
            case ReadBias():
                shards = self._host.shards(module, unwrapped(module).bias)
                return [Response(self._keep(shard.outputs), first_row=shard.first_row) for shard in shards]
            case ReadValues():
                return [self._read_values(module, request)]
            case CountExpertValues():
                key = str(len(self.tensors))
                self.tensors[key] = histogram_of(self._host.expert_tensors(module), self._host.dtype)
                return [Response(key)]
            case RunExperts():
                return [self._run_experts(module, request)]
            case Rotate():
                return self._rotate(module, request.heads)

    def _keep(self, values: torch.Tensor) -> str:
        key = str(len(self.tensors))
        self.tensors[key] = values.detach().float().cpu().contiguous().clone()
        return key

    def _on_device(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._host.device, self._host.dtype, copy=True).contiguous()

    def _multiply_matrix(self, module: Any, request: MultiplyMatrix) -> list[Response]:
        first, end, width = self._host.columns(module)
        size = _probe_size(unwrapped(module))
        if (key := f"signs{width}x{size}") not in self.tensors:
            self.tensors[key] = size * torch.cat([_signs(_PROBE_ROWS, width), _picking(request.picked_columns, width)])
        rows = self._on_device(self.tensors[key][:, first:end])
        if request.by_parameter:
            outputs = _multiply_by_parameter(module, rows)
        else:
            outputs = self._host.multiply(module, rows, self._call.adapter)
        shards = [] if outputs is None else self._host.shards(module, outputs)
        return [Response(self._keep(shard.outputs), key, shard.first_row, (first, end)) for shard in shards]

    def _multiply_sample(self, module: Any) -> list[Response]:
        """Run a small batch and a large one, since a kernel may choose its way by that."""
        first, end, width = self._host.columns(module)
        size, responses = _probe_size(unwrapped(module), steps=32), []
        for count in _SAMPLE_BATCHES:
            if (key := f"sample{width}x{count}x{size}") not in self.tensors:
                self.tensors[key] = size * _sample_rows(count, width)
            outputs = self._host.multiply(module, self._on_device(self.tensors[key][:, first:end]), None)
            if outputs is not None:
                shard = self._host.shards(module, outputs)[0]
                kept = self._keep(shard.outputs[:, :_SAMPLE_OUTPUTS])
                responses.append(Response(kept, key, shard.first_row, (first, end)))
        return responses

    def _read_values(self, module: Any, request: ReadValues) -> Response:
        values = getattr(unwrapped(module), request.leaf).flatten()
        if len(values) != request.count:
            raise ValueError(f"{request.leaf} has {len(values)} values, and the files have {request.count}")
        if inverse := self._host.inverse_of_loading(request.name_in_files, request.leaf):
            return Response(self._keep(inverse(values.float().cpu())), is_derived=True)
        return Response(self._keep(values))

    def _run_experts(self, moe_block: Any, request: RunExperts) -> Response:
        """Give all the same rows, so that one which stands in another's place is known by its output."""
        rows = _signs(_EXPERT_ROWS, request.width).repeat(request.count, 1)
        chosen = torch.arange(request.count).repeat_interleave(_EXPERT_ROWS)
        outputs = self._host.run_experts(moe_block, self._on_device(rows), chosen.to(self._host.device))
        return Response(self._keep(outputs), self._keep(rows))

    def _rotate(self, rotary: Any, heads: int) -> list[Response]:
        """Use the shape that the model does, since a kernel may be right for one shape only."""
        if rotary in self._probed_rotaries:  # Layers with equal settings share one.
            return []
        positions = torch.tensor(self._call.positions, device=self._host.device)
        shape = (len(positions), min(heads, _ROTATED_HEADS)) if heads else (len(positions),)
        before = torch.randn(*shape, rotary.head_size, generator=torch.Generator().manual_seed(0))
        # A kernel would read past the end of a table that is too short, and might end the process.
        table = getattr(rotary, "cos_sin_cache", None)
        is_past_table = positions >= (math.inf if table is None else len(table))
        after, _ = rotary(positions.masked_fill(is_past_table, 0), self._on_device(before), self._on_device(before))
        after[is_past_table] = math.nan
        self._probed_rotaries.add(rotary)
        return [Response(self._keep(after), self._keep(self._on_device(before)))]


def _probe_size(layer: Any, steps: int = 8) -> float:
    """Return a size for inputs that a layer with a fixed input scale neither rounds to zero nor clips."""
    scale = getattr(layer, "input_scale", None)
    step = float(scale.max()) if isinstance(scale, torch.Tensor) else 0.0
    return 2.0 ** math.ceil(math.log2(steps * step)) if 0 < step < 1e3 else 1.0


def _signs(count: int, width: int) -> torch.Tensor:
    return (2 * torch.randint(2, (count, width), generator=torch.Generator().manual_seed(width)) - 1).float()


def _sample_rows(count: int, width: int) -> torch.Tensor:
    """Return rows of many sizes. Half have an outlier, which makes rounding coarse, and half fill the whole range."""
    generator = torch.Generator().manual_seed(count)
    rows = torch.randn(count, width, generator=generator)
    rows[:, 0] = 6
    rows[::2] = 4 * torch.rand(rows[::2].shape, generator=generator) - 2
    return (rows * (0.5 + torch.rand(count, 1, generator=generator))).bfloat16().float()


def _picking(count: int, width: int) -> torch.Tensor:
    return torch.nn.functional.one_hot(torch.linspace(0, width - 1, count).long(), width).float()


def _multiply_by_parameter(module: Any, rows: torch.Tensor) -> torch.Tensor | None:
    """Return None where the parameter was packed in place, or freed."""
    weight = getattr(unwrapped(module), "weight", None)
    if weight is None or weight.dtype != rows.dtype or weight.shape[1:] != rows.shape[1:]:
        return None
    return rows @ weight.T
