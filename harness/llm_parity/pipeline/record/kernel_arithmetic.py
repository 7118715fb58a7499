"""Which of the legitimate kinds of arithmetic a quantised kernel has, told from its answers to a few rows."""

from collections import defaultdict

import torch

from llm_parity.checkpoints.schemes.as_run import KernelWeights
from llm_parity.checkpoints.schemes.scheme import Scheme
from llm_parity.engines.protocol import ChosenKernel, LoadedEngine
from llm_parity.errors import SetupError
from llm_parity.pipeline.planning.prepare import ReadyCase
from llm_parity.records.coverage import Arithmetic, Kernel
from llm_parity.records.internals import WeightProbe
from llm_parity.reference.case_files import scheme_in_flight
from llm_parity.reference.models.activations import rounded_rows, saturation

_TRIED = 3
"""Modules of each kind. One whose weights are wrong fits no arithmetic, and the others then speak for it."""
_MOST_MISFIT = 0.005
"""Rounding the answer to bfloat16 gives about 0.003. Rounding the rows to 8 bits changes it by 0.01 or more."""


def kernels_of(ready: ReadyCase, engine: LoadedEngine) -> tuple[Kernel, ...]:
    """Where nothing fits, a kernel is held to the size of the error that its scheme allows."""
    chosen, alike = engine.kernels(), defaultdict(list)
    for one in chosen:
        alike[_kind_of(one, ready)].append(one)
    fitted = {
        kind: next(filter(None, (_fitting(one, ready) for one in group[:_TRIED])), None)
        for kind, group in alike.items()
    }
    kernels = (one.kernel.but(arithmetic=fitted[_kind_of(one, ready)] or one.kernel.arithmetic) for one in chosen)
    return tuple(kernel if _can_be_copied(kernel, ready) else kernel.but(arithmetic="unknown") for kernel in kernels)


def _weights(kernel: Kernel, ready: ReadyCase) -> KernelWeights:
    model = ready.files.engine_model
    return KernelWeights(model, (kernel,), scheme_in_flight(ready.case, model))


def _scheme(kernel: Kernel, ready: ReadyCase) -> Scheme | None:
    weights = _weights(kernel, ready)
    return None if kernel.cache else next(filter(None, map(weights.quantisation, weights.tensors)), None)


def _kind_of(chosen: ChosenKernel, ready: ReadyCase) -> tuple[object, ...]:
    """An engine chooses its way by the kernel, the scheme and the shape."""
    if not chosen.samples or not (scheme := _scheme(chosen.kernel, ready)):
        return (chosen.kernel.name,)
    rounding = scheme.activations and (scheme.activations.grid, scheme.activations.is_static)
    return chosen.kernel.name, scheme.grid, rounding, *map(ready.files.engine_model.expected.get, chosen.kernel.tensors)


def _can_be_copied(kernel: Kernel, ready: ReadyCase) -> bool:
    """Activations in 4 bits have two levels of scales. Experts in one tensor are quantised in flight one by one."""
    scheme, model = _scheme(kernel, ready), ready.files.engine_model
    if kernel.experts and scheme_in_flight(ready.case, model):
        return all(len(model.expected[name]) <= 2 for name in _weights(kernel, ready).tensors)
    return not (scheme and scheme.activations and scheme.activations.grid.bits < 8)


def _fitting(chosen: ChosenKernel, ready: ReadyCase) -> Arithmetic | None:
    scheme = _scheme(chosen.kernel, ready) if chosen.samples else None
    if scheme is None or scheme.grid is None:
        return None
    try:
        misfits = {
            arithmetic: max(_misfit(probe, chosen.kernel.but(arithmetic=arithmetic), ready) for probe in chosen.samples)
            for arithmetic in _candidates(scheme)
        }
    except SetupError:  # Inspecting names a tensor that cannot be decoded.
        return None
    least = min(misfits.values())
    # Of kinds that answer alike, the plainest comes first.
    return next(kind for kind, misfit in misfits.items() if misfit <= 1.1 * least) if least <= _MOST_MISFIT else None


def _candidates(scheme: Scheme) -> list[Arithmetic]:
    activations, kinds = scheme.activations, list[Arithmetic]()
    # A dynamic scale for a whole batch depends on the other requests, which replay does not follow.
    if activations and (activations.is_static or activations.grid.rows == 1):
        kinds.append("exact")
        if activations.grid.kind == "int" and scheme.grid and (scheme.grid.bits, scheme.grid.columns) == (8, 0):
            kinds.append("saturating")
        if activations.grid.kind == "e4m3" and activations.grid.columns:
            kinds.append("power-of-two")
    return [*kinds, "weights-only", "roughly-int8", "roughly-fp8"]


def _misfit(probe: WeightProbe, kernel: Kernel, ready: ReadyCase) -> float:
    """Apart from each output's scale: a wrong one is a fault for the audit to find, and no kind of arithmetic."""
    weights = _weights(kernel, ready)
    matrix, scheme = weights.get(probe.tensor), weights.quantisation(probe.tensor)
    if matrix is None or scheme is None or probe.probe is None or matrix.shape[1:] != probe.probe.shape[1:]:
        return torch.inf
    outputs, columns = slice(*probe.rows), slice(*probe.columns or (None,))
    rows, matrix = probe.probe[:, columns], matrix[:, columns].float()
    wanted = (rounded_rows(scheme.activations, rows) if scheme.activations else rows) @ matrix[outputs].T
    if scheme.row_scales is not None:
        wanted += torch.as_tensor(saturation(scheme, rows, matrix))[:, outputs]
    scales = (probe.response * wanted).sum(0) / wanted.square().sum(0).clamp_min(1e-30)
    return float(((probe.response - scales * wanted).norm() / probe.response.norm()).nan_to_num(torch.inf))
