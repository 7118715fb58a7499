"""What each of the engine's experts computes, against the files."""

from collections import defaultdict
from dataclasses import replace

import torch

from llm_parity.checkpoints.layout import is_within
from llm_parity.measure.weight_audit import UNRELATED, difference
from llm_parity.records.internals import ExpertProbe, ExpertValues
from llm_parity.records.measurements import Weight
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.worker.parity_worker.histogram import histogram_of

_SAME = 0.1


def audit_experts(probes: list[ExpertProbe], reference: StreamedReference, ranks: int) -> list[Weight]:
    """Compare each expert's output as a whole, since engines pack experts for their kernels."""
    shares: dict[str, list[ExpertProbe]] = defaultdict(list)
    for probe in probes:
        shares[probe.module].append(probe)
    layout, weights = reference.layout, []
    for layer, mixture in layout.mixtures.items():
        if len(shares[mixture.experts]) != ranks:
            continue
        rows = shares[mixture.experts][0].rows
        chosen = torch.arange(mixture.count).repeat_interleave(len(rows) // mixture.count)[:, None]
        with reference.layer(layer):
            answers = [
                side.module(mixture.experts)(
                    rows.to(side.device, side.dtype),
                    chosen.to(side.device),
                    torch.ones(chosen.shape).to(side.device, side.dtype),
                )
                for side in reference.sides
            ]
        fp32, same_dtype = (answer.cpu().chunk(mixture.count) for answer in answers)
        engine = torch.stack([probe.response for probe in shares[mixture.experts]]).sum(0).chunk(mixture.count)
        same_dtype_values = [difference("", *pair, 0).error for pair in zip(same_dtype, fp32, strict=True)]
        floor = max(reference.sides[1].unit(mixture.experts), *same_dtype_values)
        covers = tuple(name for name in layout.expected if is_within(layout.parameters[name], mixture.experts))
        for number, engine_output in enumerate(engine):
            weight = difference(f"{mixture.experts}.{number}", engine_output, fp32[number], floor)
            others = range(mixture.count) if weight.similarity < UNRELATED < weight.error else ()
            source = next(
                (other for other in others if difference("", engine_output, fp32[other], floor).error < _SAME), None
            )
            equals = None if source is None else f"{mixture.experts}.{source}"
            # An expert has no rows of its own to point to.
            weights.append(
                replace(weight, worst_row=-1, worst_row_error=0, equals=equals, covers=covers, is_expert=True)
            )
    return weights


def audit_expert_values(probes: list[ExpertValues], reference: StreamedReference) -> list[Weight]:
    """Compare the experts' values by their histogram.

    One step of training moves an expert by less than its rounding, so only its very values show a missed one.
    """
    layout, weights = reference.layout, []
    for layer, mixture in layout.mixtures.items():
        if not (shares := [probe.counts for probe in probes if probe.module == mixture.experts]):
            continue
        same_dtype = reference.sides[1]
        with reference.layer(layer):
            wanted = histogram_of(same_dtype.module(mixture.experts).parameters(), same_dtype.dtype)
        surplus = torch.stack(shares).sum(0) - wanted
        unequal = max(int(surplus.clamp_min(0).sum()), -int(surplus.clamp_max(0).sum())) / max(int(wanted.sum()), 1)
        covers = tuple(name for name in layout.expected if is_within(layout.parameters[name], mixture.experts))
        floor = same_dtype.unit(mixture.experts)
        weights.append(Weight(mixture.experts, None, 0, floor, -1, 0, 1, 1, covers=covers, unequal=min(unequal, 1)))
    return weights
