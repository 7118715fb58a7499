"""What the engine computes with, against the files."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from llm_parity.checkpoints.layout import in_any_layer
from llm_parity.checkpoints.schemes.activations import rounded_rows, saturation
from llm_parity.checkpoints.schemes.scheme import Scheme
from llm_parity.records.internals import WeightProbe
from llm_parity.records.measurements import Weight
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.layerwise import LayerwiseModel, Slot

UNRELATED = 0.5
SAME = 0.02
_MOST_SEARCHES = 8
_SLICE = 8192
_ROWS_AT_ONCE = 1024
_LEAST_MOVED = 1 / 8


@dataclass(frozen=True)
class _Place:
    tensor: str
    offset: int
    """The row at which the probed part of the tensor begins."""


def audit_weights(probes: list[WeightProbe], same_dtype: LayerwiseModel) -> list[Weight]:
    """Compare each tensor with the file's values as an honest engine would hold them."""
    several_ranks = any(probe.rank for probe in probes)
    audited = [
        (probe, place, _compare(probe, place, same_dtype)) for probe in probes if (place := _locate(probe, same_dtype))
    ]
    orders = _own_orders(audited, same_dtype)
    for at, (probe, place, _) in enumerate(audited):
        if (order := orders.get(_rows_key(probe, place))) is not None:
            audited[at] = probe, place, _compare(probe, place, same_dtype, order)
    strangers = sum(weight.similarity < UNRELATED < weight.error for _, _, weight in audited)
    weights = []
    for probe, place, weight in audited:
        # A swap involves few tensors. Where most are unrelated, nothing was loaded, and a search would be in vain.
        is_sought = weight.similarity < UNRELATED < weight.error and strangers <= _MOST_SEARCHES
        equals = _find_source(probe, place, same_dtype) if is_sought else None
        weights.append(replace(weight, rank=probe.rank if several_ranks else None, equals=equals))
    return weights


def audit_adapter(probes: list[WeightProbe], fp32: LayerwiseModel) -> list[Weight]:
    """Compare what the engine's copy of an adapter adds to each projection, against what PEFT's does."""
    weights, several_ranks, dtype = [], any(probe.rank for probe in probes), fp32.engine_dtype
    for probe in probes:
        if (place := _locate(probe, fp32)) is None or place.tensor in fp32.layout.converted or probe.probe is None:
            continue
        name = fp32.layout.module_name(place.tensor).removesuffix(".weight")
        module, added, unequal = fp32.module(name), torch.zeros_like(probe.response), 0.0
        if "default" in getattr(module, "lora_A", ()):
            down, up = (part["default"].weight.data.cpu() for part in (module.lora_A, module.lora_B))
            columns, scaling = slice(*probe.columns or (None,)), module.scaling["default"]
            rows, down, up = probe.probe[:, columns].double(), down[:, columns], up[_rows(probe, place.offset)]
            added = (rows @ down.double().T @ up.double().T * scaling).float()
            if probe.exact and added.shape == probe.response.shape:
                # An engine may scale B before it rounds it, or after, or scale the product.
                held = ((up * scaling).to(dtype), up.to(dtype) * scaling, up.to(dtype).double() * scaling)
                products = (rows @ down.to(dtype).double().T @ values.double().T for values in held)
                unequal = min(_unequal_products(probe.response, product) for product in products)
        if added.any() or probe.response.any():
            unit = arithmetic.rounding_unit(dtype)
            weight = difference(f"{name}.lora", probe.response, added, unit, place.offset + probe.rows[0])
            weights.append(replace(weight, rank=probe.rank if several_ranks else None, unequal=unequal))
    return weights


def _unequal_products(engine: torch.Tensor, wanted: torch.Tensor) -> float:
    """Return how far two products differ.

    Both were summed in float64, so equal matrices give equal answers, but for storing those in float32.
    """
    allowed = 2.0**-22 * (wanted.abs() + wanted.square().mean().sqrt())
    return 1 - float(((engine - wanted).abs() <= allowed).double().mean())


def _locate(probe: WeightProbe, side: LayerwiseModel) -> _Place | None:
    places = filter(None, [probe.fused, (probe.tensor, 0)])
    return next((_Place(name, offset) for name, offset in places if name in side.layout.parameters), None)


def _slot(tensor: str, same_dtype: LayerwiseModel) -> Slot:
    return same_dtype.slots[same_dtype.layout.parameters[tensor]]


def _shape(tensor: str, same_dtype: LayerwiseModel) -> tuple[int, ...]:
    return (
        same_dtype.layout.expected.get(tensor, ())
        if tensor in same_dtype.layout.converted
        else tuple(_slot(tensor, same_dtype).shape)
    )


def _held(tensor: str, same_dtype: LayerwiseModel) -> torch.Tensor:
    """Return the tensor as the engine holds it. A matrix has its outputs first."""
    slot = _slot(tensor, same_dtype)
    if tensor in same_dtype.layout.converted:
        stored = same_dtype.reader.read_tensor(tensor)
        return torch.zeros(_shape(tensor, same_dtype)) if stored is None else same_dtype.as_held(stored, slot)
    is_in_files = same_dtype.is_streamed(slot) or same_dtype.is_unloaded(slot)
    values = same_dtype.values_of(slot) if is_in_files else slot.values.cpu()
    return values.T if tensor in same_dtype.layout.transposed else values


def _rows(probe: WeightProbe, offset: int) -> slice:
    return slice(offset + probe.rows[0], offset + probe.rows[1])


def _answer(probe: WeightProbe, offset: int, values: torch.Tensor, scheme: Scheme | None = None) -> torch.Tensor:
    if probe.probe is None:
        return values.flatten()[_rows(probe, offset)].float()[None]
    columns, chosen = slice(*probe.columns) if probe.columns else slice(None), values[_rows(probe, offset)]
    inputs = taken = probe.probe[:, columns]
    if scheme and scheme.activations and scheme.activations.is_static:  # A dynamic scale leaves signs as they are.
        taken = rounded_rows(scheme.activations, inputs)
    answer = torch.cat([taken @ rows[:, columns].float().T for rows in chosen.split(_SLICE)], 1)
    if scheme and scheme.row_scales is not None:
        answer += torch.as_tensor(saturation(scheme, inputs, values[:, columns]))[:, _rows(probe, offset)]
    return answer


def _compare(
    probe: WeightProbe, place: _Place, same_dtype: LayerwiseModel, order: torch.Tensor | None = None
) -> Weight:
    """Compare one probe. `order` has the file's row for each of the engine's, where those differ."""
    layout, name = same_dtype.layout, same_dtype.layout.module_name(place.tensor)
    scheme = same_dtype.quantisation(_slot(place.tensor, same_dtype).name)
    floor = arithmetic.rounding_unit(arithmetic.compute_dtype(same_dtype.dtype, scheme))
    engine = torch.atleast_2d(probe.response)
    fits = probe.probe is None or probe.probe.shape[1] in _shape(place.tensor, same_dtype)
    if order is not None:
        wanted = _every_answer(probe, place.tensor, same_dtype)[:, order]
    else:
        wanted = _answer(probe, place.offset, _held(place.tensor, same_dtype), scheme) if fits else engine[:, :0]
    if name in (f"{layout.embedding}.weight", f"{layout.head}.weight"):
        # A vocabulary of another size shows in the logits. Here the shared rows are compared.
        shared = min(engine.shape[1], wanted.shape[1])
        engine, wanted = (engine[:, :shared], wanted[:, :shared]) if shared else (engine, wanted)
    if engine.shape == wanted.shape:  # The probe's own sum may not fit the dtype, which says nothing of the tensor.
        engine = torch.where(
            ~engine.isfinite() & (wanted.abs() > torch.finfo(same_dtype.dtype).max * (1 - floor)), wanted, engine
        )
    weight = replace(difference(name, engine, wanted, floor, place.offset + probe.rows[0]), covers=(place.tensor,))
    if probe.exact and not scheme and engine.shape == wanted.shape:
        return replace(weight, unequal=_unequal_share(engine[-probe.exact :], wanted[-probe.exact :], same_dtype))
    return weight


def _unequal_share(engine: torch.Tensor, wanted: torch.Tensor, same_dtype: LayerwiseModel) -> float:
    """Return the share of values that differ.

    One step of training moves a tensor by less than a sum's rounding, so only its very values show a missed one.
    """
    engine, wanted = engine.to(same_dtype.dtype).float(), wanted.to(same_dtype.dtype).float()
    kind = torch.finfo(same_dtype.dtype)
    allowed: torch.Tensor | float = kind.tiny  # Kernels may take smaller values for zero.
    if same_dtype.has_merged_weights:  # Merging rounds, and may do so in another order.
        allowed = kind.eps * (2 * wanted.abs() + wanted.square().mean().sqrt() / 4)
    return 1 - float(((engine - wanted).abs() <= allowed).double().mean())


def difference(name: str, engine: torch.Tensor, wanted: torch.Tensor, floor: float, first_row: int = 0) -> Weight:
    """Score a tensor. Each column is the answer of one row of the tensor."""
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


def _find_source(probe: WeightProbe, place: _Place, same_dtype: LayerwiseModel) -> str | None:
    layout, shape = same_dtype.layout, _shape(place.tensor, same_dtype)
    alike = (name for name in layout.parameters if _shape(name, same_dtype) == shape)
    lookalike = next(
        (name for name in alike if _compare(probe, _Place(name, place.offset), same_dtype).error < SAME), None
    )
    return lookalike and layout.module_name(lookalike)


def _rows_key(probe: WeightProbe, place: _Place) -> tuple[object, ...]:
    """Return a key that is equal for a matrix and its bias."""
    return re.sub(r"\.(weight|bias)$", "", place.tensor), probe.rank, *probe.rows


def _own_orders(
    audited: list[tuple[WeightProbe, _Place, Weight]], same_dtype: LayerwiseModel
) -> dict[tuple[object, ...], torch.Tensor]:
    """Return the engine's own orders of rows, as for attention's heads. Such an order is the same in every layer.

    That explains the order alone: the values are still compared, and the block's output shows whether it is right.
    """
    layout, alike = same_dtype.layout, defaultdict(list)
    for probe, place, weight in audited:
        is_convolution = probe.probe is None and len(_shape(place.tensor, same_dtype)) > 2
        makes_heads = layout.blocks.get(layout.block_of(place.tensor)) in ("attention", "mixer")
        is_last = layout.module_name(place.tensor).removesuffix(".weight") in layout.last_projections
        if is_convolution or (place.tensor in layout.projections and makes_heads and not is_last):
            alike[in_any_layer(place.tensor)].append((probe, place, weight))
    known_orders: dict[tuple[object, ...], torch.Tensor] = {}
    for probes in alike.values():
        differing = {place.tensor for _, place, weight in probes if weight.error > SAME}
        if differing != {place.tensor for _, place, _ in probes}:
            continue
        orders = {_rows_key(probe, place): _order_of(probe, place, same_dtype) for probe, place, _ in probes}
        if all(order is not None for order in orders.values()):
            known_orders |= {key: order for key, order in orders.items() if order is not None}
    return known_orders


def _every_answer(probe: WeightProbe, tensor: str, same_dtype: LayerwiseModel) -> torch.Tensor:
    values = _held(tensor, same_dtype)
    return _answer(replace(probe, rows=(0, values.numel() if probe.probe is None else len(values))), 0, values)


def _order_of(probe: WeightProbe, place: _Place, same_dtype: LayerwiseModel) -> torch.Tensor | None:
    """Return the order of the rows.

    None unless nearly every row is one of the file's. A few that have changed places are a fault, and no layout.
    """
    if probe.probe is not None and probe.probe.shape[1:] != _held(place.tensor, same_dtype).shape[1:]:
        return None
    every = _every_answer(probe, place.tensor, same_dtype)
    if probe.probe is None:
        return (
            every[0].argsort()[probe.response.argsort().argsort()] if every.numel() == probe.response.numel() else None
        )
    responses, rows = probe.response.T.double(), every.T.double()
    nearest = [torch.cdist(part, rows).min(1) for part in responses.split(_ROWS_AT_ONCE)]
    distances, order = torch.cat([match.values for match in nearest]), torch.cat([match.indices for match in nearest])
    is_found = (distances <= SAME * responses.norm(dim=1)).double().mean() > 0.99
    moved = (order != torch.arange(len(order)) + place.offset + probe.rows[0]).double().mean()
    return order if is_found and moved >= _LEAST_MOVED else None
