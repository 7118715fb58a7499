"""What the engine computes with, against the files."""

from dataclasses import replace

import torch
from transformers.pytorch_utils import Conv1D

from llm_parity.records.internals import WeightProbe
from llm_parity.records.measurements import Weight
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.layerwise import LayerwiseModel

_UNRELATED = 0.5
_MOST_SEARCHES = 8
_SLICE = 8192


def audit_weights(probes: list[WeightProbe], twin: LayerwiseModel) -> list[Weight]:
    """Each tensor is compared with the file's values as an honest engine would hold them."""
    audited: list[tuple[WeightProbe, Weight]] = []
    several_ranks = any(probe.rank for probe in probes)
    for probe in probes:
        if place := _locate(probe, twin):
            weight = _compare(probe, *place, twin)
            audited.append((probe, replace(weight, rank=probe.rank if several_ranks else None)))
    strangers = [at for at, (_, weight) in enumerate(audited) if weight.similarity < _UNRELATED < weight.error]
    # A swap involves few tensors. Where most are unrelated, nothing was loaded, and a search would be in vain.
    for at in strangers if len(strangers) <= _MOST_SEARCHES else ():
        probe, weight = audited[at]
        audited[at] = (probe, replace(weight, equals=_find_source(probe, twin)))
    return [weight for _, weight in audited]


def _locate(probe: WeightProbe, twin: LayerwiseModel) -> tuple[str, int] | None:
    """The reference's name for the tensor, and the row at which the probed part of it begins."""
    for name, offset in filter(None, [probe.fused, (probe.tensor, 0)]):
        if twin.family.module_name(name) in twin.slots:
            return twin.family.module_name(name), offset
    return None


def _expected(probe: WeightProbe, name: str, offset: int, twin: LayerwiseModel) -> torch.Tensor:
    slot = twin.slots[name]
    streamed = slot in twin.streamed.get(twin.family.layer_of(name) or 0, [])
    values = twin.values_of(slot) if streamed else getattr(slot.module, slot.attribute).data.cpu()
    if probe.probe is None:
        return values[offset + probe.rows[0] : offset + probe.rows[1]].float()[None]
    values = (values.T if isinstance(slot.module, Conv1D) else values)[offset + probe.rows[0] : offset + probe.rows[1]]
    columns = slice(*probe.columns) if probe.columns else slice(None)
    return torch.cat([probe.probe[:, columns] @ rows[:, columns].float().T for rows in values.split(_SLICE)], 1)


def _compare(probe: WeightProbe, name: str, offset: int, twin: LayerwiseModel) -> Weight:
    floor = arithmetic.rounding_unit(arithmetic.compute_dtype(twin.dtype, twin.quantisation(name)))
    engine = torch.atleast_2d(probe.response).nan_to_num(1e15, 1e15, -1e15).double()
    fits = probe.probe is None or probe.probe.shape[1] in twin.slots[name].shape
    wanted = _expected(probe, name, offset, twin).double() if fits else engine[:, :0]
    if name in (f"{twin.family.embedding}.weight", f"{twin.family.head}.weight"):
        # A vocabulary of another size shows in the logits. Here the shared rows are compared.
        shared = min(engine.shape[1], wanted.shape[1])
        engine, wanted = (engine[:, :shared], wanted[:, :shared]) if shared else (engine, wanted)
    if engine.shape != wanted.shape:
        return Weight(name, None, 1.0, floor, probe.rows[0], 1.0, similarity=0.0, scale=0.0)
    size, own_size = wanted.norm().clamp_min(1e-30), engine.norm().clamp_min(1e-30)
    rows = (engine - wanted).norm(dim=0) / wanted.norm(dim=0).clamp_min(size / wanted.shape[1] ** 0.5)
    overlap = float((engine * wanted).sum())
    return Weight(
        name,
        None,
        error=min(float((engine - wanted).norm() / size), 1e6),
        floor=floor,
        worst_row=offset + probe.rows[0] + int(rows.argmax()),
        worst_row_error=min(float(rows.max()), 1e6),
        similarity=overlap / float(size * own_size),
        scale=overlap / float(size**2),
    )


def _find_source(probe: WeightProbe, twin: LayerwiseModel) -> str | None:
    place = _locate(probe, twin)
    assert place is not None
    alike = (name for name, slot in twin.slots.items() if slot.shape == twin.slots[place[0]].shape)
    return next((name for name in alike if _compare(probe, name, place[1], twin).error < 0.02), None)
