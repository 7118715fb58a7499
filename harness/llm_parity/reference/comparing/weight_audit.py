"""What the engine computes with, against the files."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from llm_parity.checkpoints.layout import in_any_layer
from llm_parity.checkpoints.schemes.scheme import Scheme
from llm_parity.records.internals import WeightProbe
from llm_parity.records.measurements import Weight
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.activations import rounded_rows, saturation
from llm_parity.reference.models.layerwise import LayerwiseModel, Slot

UNRELATED = 0.5
SAME = 0.02
_MOST_SEARCHES = 8
_SLICE = 8192
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class _Place:
    tensor: str
    offset: int
    """The row at which the probed part of the tensor begins."""


def audit_weights(probes: list[WeightProbe], twin: LayerwiseModel) -> tuple[list[Weight], list[str]]:
    """Each tensor is compared with the file's values as an honest engine would hold them.

    Also gives the tensors that cannot be compared, since the engine has their rows in an order of its own.
    """
    several_ranks = any(probe.rank for probe in probes)
    audited = [(probe, place, _compare(probe, place, twin)) for probe in probes if (place := _locate(probe, twin))]
    reordered = _reordered(audited, twin)
    audited = [item for item in audited if item[1].tensor not in reordered]
    strangers = sum(weight.similarity < UNRELATED < weight.error for _, _, weight in audited)
    weights = []
    for probe, place, weight in audited:
        # A swap involves few tensors. Where most are unrelated, nothing was loaded, and a search would be in vain.
        is_sought = weight.similarity < UNRELATED < weight.error and strangers <= _MOST_SEARCHES
        equals = _find_source(probe, place, twin) if is_sought else None
        weights.append(replace(weight, rank=probe.rank if several_ranks else None, equals=equals))
    return weights, sorted(reordered)


def audit_adapter(probes: list[WeightProbe], truth: LayerwiseModel, unit: float) -> list[Weight]:
    """What the engine's copy of an adapter adds to each projection, against what PEFT's does."""
    weights, several_ranks = [], any(probe.rank for probe in probes)
    for probe in probes:
        if (place := _locate(probe, truth)) is None or place.tensor in truth.layout.converted:
            continue
        name = truth.layout.module_name(place.tensor).removesuffix(".weight")
        module, added = truth.module(name), torch.zeros_like(probe.response)
        if "default" in getattr(module, "lora_A", ()):
            down, up = (part["default"].weight.data.float().cpu() for part in (module.lora_A, module.lora_B))
            added = _answer(replace(probe, rows=(0, len(down))), 0, down) @ up[_rows(probe, place.offset)].T
            added = added * module.scaling["default"]
        if added.any() or probe.response.any():
            weight = difference(f"{name}.lora", probe.response, added, unit, place.offset + probe.rows[0])
            weights.append(replace(weight, rank=probe.rank if several_ranks else None))
    return weights


def _locate(probe: WeightProbe, side: LayerwiseModel) -> _Place | None:
    places = filter(None, [probe.fused, (probe.tensor, 0)])
    return next((_Place(name, offset) for name, offset in places if name in side.layout.parameters), None)


def _slot(tensor: str, twin: LayerwiseModel) -> Slot:
    return twin.slots[twin.layout.parameters[tensor]]


def _shape(tensor: str, twin: LayerwiseModel) -> tuple[int, ...]:
    return twin.layout.expected.get(tensor, ()) if tensor in twin.layout.converted else tuple(_slot(tensor, twin).shape)


def _held(tensor: str, twin: LayerwiseModel) -> torch.Tensor:
    """A matrix has its outputs first."""
    slot = _slot(tensor, twin)
    if tensor in twin.layout.converted:
        stored = twin.reader.read_tensor(tensor)
        return torch.zeros(_shape(tensor, twin)) if stored is None else twin.as_held(stored, slot)
    values = twin.values_of(slot) if twin.is_streamed(slot) else slot.values.cpu()
    return values.T if tensor in twin.layout.transposed else values


def _rows(probe: WeightProbe, offset: int) -> slice:
    return slice(offset + probe.rows[0], offset + probe.rows[1])


def _answer(probe: WeightProbe, offset: int, values: torch.Tensor, scheme: Scheme | None = None) -> torch.Tensor:
    if probe.probe is None:
        return values.flatten()[_rows(probe, offset)].float()[None]
    columns, chosen = slice(*probe.columns) if probe.columns else slice(None), values[_rows(probe, offset)]
    given = taken = probe.probe[:, columns]
    if scheme and scheme.activations and scheme.activations.is_static:  # A dynamic scale leaves signs as they are.
        taken = rounded_rows(scheme.activations, given)
    answer = torch.cat([taken @ rows[:, columns].float().T for rows in chosen.split(_SLICE)], 1)
    if scheme and scheme.row_scales is not None:
        answer += torch.as_tensor(saturation(scheme, given, values[:, columns]))[:, _rows(probe, offset)]
    return answer


def _compare(probe: WeightProbe, place: _Place, twin: LayerwiseModel) -> Weight:
    layout, name = twin.layout, twin.layout.module_name(place.tensor)
    scheme = twin.quantisation(_slot(place.tensor, twin).name)
    floor = arithmetic.rounding_unit(arithmetic.compute_dtype(twin.dtype, scheme))
    engine = torch.atleast_2d(probe.response)
    fits = probe.probe is None or probe.probe.shape[1] in _shape(place.tensor, twin)
    wanted = _answer(probe, place.offset, _held(place.tensor, twin), scheme) if fits else engine[:, :0]
    if name in (f"{layout.embedding}.weight", f"{layout.head}.weight"):
        # A vocabulary of another size shows in the logits. Here the shared rows are compared.
        shared = min(engine.shape[1], wanted.shape[1])
        engine, wanted = (engine[:, :shared], wanted[:, :shared]) if shared else (engine, wanted)
    if engine.shape == wanted.shape:  # The probe's own sum may not fit the dtype, which says nothing of the tensor.
        engine = torch.where(
            ~engine.isfinite() & (wanted.abs() > torch.finfo(twin.dtype).max * (1 - floor)), wanted, engine
        )
    weight = replace(difference(name, engine, wanted, floor, place.offset + probe.rows[0]), covers=(place.tensor,))
    if probe.exact and not scheme and engine.shape == wanted.shape:
        return replace(weight, unequal=_unequal_share(engine[-probe.exact :], wanted[-probe.exact :], twin))
    return weight


def _unequal_share(engine: torch.Tensor, wanted: torch.Tensor, twin: LayerwiseModel) -> float:
    """One step of training moves a tensor by less than a sum's rounding, so only its very values show a missed one."""
    engine, wanted = engine.to(twin.dtype).float(), wanted.to(twin.dtype).float()
    kind = torch.finfo(twin.dtype)
    allowed: torch.Tensor | float = kind.tiny  # Kernels may take smaller values for zero.
    if twin.has_merged_weights:  # Merging rounds, and may do so in another order.
        allowed = kind.eps * (2 * wanted.abs() + wanted.square().mean().sqrt() / 4)
    return 1 - float(((engine - wanted).abs() <= allowed).double().mean())


def difference(name: str, engine: torch.Tensor, wanted: torch.Tensor, floor: float, first_row: int = 0) -> Weight:
    """Each column is the answer of one row of the tensor."""
    if engine.shape != wanted.shape:
        return Weight(name, None, 1.0, floor, first_row, 1.0, similarity=0.0, scale=0.0)
    engine, wanted = engine.nan_to_num(1e15, 1e15, -1e15).double(), wanted.double()
    size, own_size = wanted.norm().clamp_min(1e-30), engine.norm().clamp_min(1e-30)
    rows = (engine - wanted).norm(dim=0) / wanted.norm(dim=0).clamp_min(size / wanted.shape[1] ** 0.5)
    overlap = float((engine * wanted).sum())
    return Weight(
        name,
        None,
        error=min(float((engine - wanted).norm() / size), 1e6),
        floor=floor,
        worst_row=first_row + int(rows.argmax()),
        worst_row_error=min(float(rows.max()), 1e6),
        similarity=overlap / float(size * own_size),
        scale=overlap / float(size**2),
    )


def _find_source(probe: WeightProbe, place: _Place, twin: LayerwiseModel) -> str | None:
    layout, shape = twin.layout, _shape(place.tensor, twin)
    alike = (name for name in layout.parameters if _shape(name, twin) == shape and not layout.is_in_tower(name))
    found = next((name for name in alike if _compare(probe, _Place(name, place.offset), twin).error < SAME), None)
    return found and layout.module_name(found)


def _reordered(audited: list[tuple[WeightProbe, _Place, Weight]], twin: LayerwiseModel) -> set[str]:
    """An order of the engine's own is the same in every layer. In one layer alone it is a fault."""
    alike: dict[str, dict[str, list[tuple[WeightProbe, Weight]]]] = defaultdict(lambda: defaultdict(list))
    for probe, place, weight in audited:
        is_packable = probe.probe is None and len(_shape(place.tensor, twin)) > 2  # A convolution's kernel.
        if is_packable or (probe.probe is not None and place.tensor in twin.layout.projections):
            alike[in_any_layer(place.tensor)][place.tensor].append((probe, weight))
    found = set()
    for tensors in alike.values():
        differ = all(any(weight.error > SAME for _, weight in probes) for probes in tensors.values())
        if differ and all(_has_rows_of(probe, name, twin) for name, probes in tensors.items() for probe, _ in probes):
            found |= {
                *tensors,
                *(name.removesuffix("weight") + "bias" for name in {*tensors} & twin.layout.projections),
            }
    return found & twin.layout.expected.keys()


def _has_rows_of(probe: WeightProbe, tensor: str, twin: LayerwiseModel) -> bool:
    values = _held(tensor, twin)
    if probe.probe is None:
        return probe.response.sort().values.equal(values.flatten().float().sort().values)
    if probe.probe.shape[1] != values.shape[1]:
        return False
    every = _answer(replace(probe, rows=(0, len(values))), 0, values).T
    sample = probe.response.T[:: max(1, probe.response.shape[1] // _SAMPLED_ROWS)]
    nearest = torch.cdist(sample.double(), every.double()).amin(1)
    return bool((nearest <= SAME * sample.norm(dim=1)).all())
