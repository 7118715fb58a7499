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
    """Engines pack experts for their kernels, so each is asked as a whole, and the twin's answer gives the floor."""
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
        truth, twin = (answer.cpu().chunk(mixture.count) for answer in answers)
        engine = torch.stack([probe.response for probe in shares[mixture.experts]]).sum(0).chunk(mixture.count)
        twins = [difference("", *pair, 0).error for pair in zip(twin, truth, strict=True)]
        floor = max(reference.sides[1].unit(mixture.experts), *twins)
        covers = tuple(name for name in layout.expected if is_within(layout.parameters[name], mixture.experts))
        for number, own in enumerate(engine):
            weight = difference(f"{mixture.experts}.{number}", own, truth[number], floor)
            others = range(mixture.count) if weight.similarity < UNRELATED < weight.error else ()
            source = next((other for other in others if difference("", own, truth[other], floor).error < _SAME), None)
            equals = None if source is None else f"{mixture.experts}.{source}"
            # An expert has no rows of its own to point to.
            weights.append(
                replace(weight, worst_row=-1, worst_row_error=0, equals=equals, covers=covers, is_expert=True)
            )
    return weights


def audit_expert_values(probes: list[ExpertValues], reference: StreamedReference) -> list[Weight]:
    """One step of training moves an expert by less than its rounding, so only its very values show a missed one."""
    layout, weights = reference.layout, []
    for layer, mixture in layout.mixtures.items():
        if not (shares := [probe.counts for probe in probes if probe.module == mixture.experts]):
            continue
        twin = reference.sides[1]
        with reference.layer(layer):
            wanted = histogram_of(twin.module(mixture.experts).parameters(), twin.dtype)
        surplus = torch.stack(shares).sum(0) - wanted
        unequal = max(int(surplus.clamp_min(0).sum()), -int(surplus.clamp_max(0).sum())) / max(int(wanted.sum()), 1)
        covers = tuple(name for name in layout.expected if is_within(layout.parameters[name], mixture.experts))
        floor = twin.unit(mixture.experts)
        weights.append(Weight(mixture.experts, None, 0, floor, -1, 0, 1, 1, covers=covers, unequal=min(unequal, 1)))
    return weights
