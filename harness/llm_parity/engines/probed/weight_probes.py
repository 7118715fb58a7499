"""Which probes a model's weights need, and which tensors of the files their responses stand for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from llm_parity.engines.probed.pairing import Pairing
from llm_parity.engines.protocol import Audit, AuditLimits
from llm_parity.records.internals import ExpertProbe, ExpertValues, Internals, RotaryProbe, WeightProbe
from llm_parity.worker.parity_worker.probes import messages

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class PlannedProbe:
    request: messages.WeightProbeRequest
    sizes: dict[str, int]
    """Tensors in the order that the engine fuses them, each with its number of rows. Or a module of transformers."""
    exact: int = 0
    """See `WeightProbe.exact`."""

    def with_picked(self, columns: int) -> PlannedProbe:
        """Return a probe that also reads values exactly. A vector's are read as they are anyway."""
        if isinstance(self.request, messages.MultiplyMatrix):
            return PlannedProbe(replace(self.request, picked_columns=columns), self.sizes, exact=columns)
        return replace(self, exact=1)


def of_weights(pairing: Pairing) -> Iterator[PlannedProbe]:
    layout = pairing.layout
    fused: dict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor, place in sorted(pairing.places.items(), key=lambda item: item[1].piece or 0):
        fused[place.module, place.leaf].append(tensor)
    for (module, leaf), tensors in fused.items():
        shapes = {name: layout.expected.get(name, layout.expected[layout.embedding_tensor]) for name in tensors}
        pieces = [pairing.places[name].piece for name in tensors]
        if pieces != [None] and (None in pieces or pieces[0] != 0 or len({*pieces}) < len(pieces)):
            continue  # Where each of them lies is not known.
        rows = {name: shape[1 if name in layout.transposed else 0] if shape else 1 for name, shape in shapes.items()}
        is_matrix = pairing.tree.modules[module].is_matrix
        if is_matrix and leaf == "weight" and len(shapes[tensors[0]]) == 2:
            yield PlannedProbe(messages.MultiplyMatrix(module), rows)
        elif is_matrix and leaf == "bias":
            yield PlannedProbe(messages.ReadBias(module), rows)
        else:
            sizes = {name: math.prod(shape) for name, shape in shapes.items()}
            yield PlannedProbe(messages.ReadValues(module, leaf, sum(sizes.values()), tensors[0]), sizes)
    for mixture in layout.mixtures.values():
        if mixture.takes_choice and (moe_block := pairing.module(mixture.moe_block)):
            yield PlannedProbe(messages.RunExperts(moe_block, mixture.count, layout.width), {mixture.experts: 0})


def of_expert_values(pairing: Pairing) -> Iterator[PlannedProbe]:
    for mixture in pairing.layout.mixtures.values():
        if moe_block := pairing.module(mixture.moe_block):
            yield PlannedProbe(messages.CountExpertValues(moe_block), {mixture.experts: 0})


def limits_of(pairing: Pairing, probes: list[PlannedProbe], not_applicable: set[str]) -> AuditLimits:
    """Return what the audit cannot show.

    `not_applicable` has tensors, and modules of experts. Experts that transformers cannot call alone join those.
    """
    layout = pairing.layout
    experts = tuple(
        f"{mixture.experts}."
        for mixture in layout.mixtures.values()
        if mixture.experts in not_applicable or not mixture.takes_choice
    )
    return AuditLimits(
        unreadable={
            name for name in layout.expected if name in not_applicable or layout.parameters[name].startswith(experts)
        },
        unpaired=set(pairing.tensors) - {name for probe in probes for name in probe.sizes},
    )


def add_replies(
    audit: Audit,
    probes: list[PlannedProbe],
    call: messages.ProbeWeights,
    rank: messages.RankWeights,
    tensors: dict[str, torch.Tensor],
) -> None:
    """Add what one rank gave. A probe that does not apply adds nothing, which is a gap unless the plan excuses it."""
    for probe, reply in zip(probes, rank.replies, strict=True):
        if isinstance(reply, messages.Failed):
            audit.failures.append(f"the probe of {next(iter(probe.sizes))} failed with {reply.error}")
        elif isinstance(reply, messages.Answer):
            for response in reply.value:
                _add_response(audit.internals, probe, response, call, rank.rank, tensors)


def _add_response(
    internals: Internals,
    probe: PlannedProbe,
    response: messages.Response,
    call: messages.ProbeWeights,
    rank: int,
    tensors: dict[str, torch.Tensor],
) -> None:
    import torch

    name, output = next(iter(probe.sizes)), tensors[response.output]
    rows_in = tensors[response.input] if response.input else None
    match probe.request:
        case messages.CountExpertValues():
            internals.histograms.append(ExpertValues(name, output))
        case messages.RunExperts() if rows_in is not None:
            internals.experts.append(ExpertProbe(name, rows_in, output))
        case messages.Rotate() if rows_in is not None:
            before = rows_in.flatten(0, -2)
            positions = torch.tensor(call.positions).repeat_interleave(len(before) // len(call.positions))
            if rank == 0:
                internals.rotary.append(RotaryProbe(name, positions, before, output.view(before.shape)))
        case _:
            columns = (response.columns[0], response.columns[1]) if response.columns else None
            exact = 0 if response.is_derived else probe.exact
            internals.weights.extend(
                WeightProbe(tensor, rank, part, rows, columns, rows_in, adapter=call.adapter, exact=exact)
                for tensor, rows, part in _split_by_tensor(probe.sizes, response.first_row, output)
            )


def _split_by_tensor(
    sizes: dict[str, int], first: int, output: torch.Tensor
) -> Iterator[tuple[str, tuple[int, int], torch.Tensor]]:
    """Split an output among fused tensors, which lie end to end."""
    offset, end = 0, first + output.shape[-1]
    for name, size in sizes.items():
        start, stop = max(first, offset), min(end, offset + size)
        if start < stop:
            yield name, (start - offset, stop - offset), output[..., start - first : stop - first]
        offset += size


def fingerprints(internals: Internals) -> dict[str, bytes]:
    """Return bytes that are equal for a tensor that answers alike on every rank. A layer's experts count as one."""
    by_name: dict[str, bytes] = defaultdict(bytes)
    for probe in internals.weights:
        by_name[probe.tensor] += probe.response.numpy().tobytes()
    for experts in internals.experts:
        by_name[experts.module] += experts.response.numpy().tobytes()
    return dict(by_name)
