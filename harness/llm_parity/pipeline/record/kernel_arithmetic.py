"""Which of the legitimate kinds of arithmetic a quantised kernel has, told from its answers to a few rows."""

from collections import defaultdict

import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.kernel_weights import KernelWeights
from llm_parity.checkpoints.schemes.activations import may_saturate, rounded_rows, saturation
from llm_parity.checkpoints.schemes.scheme import Scheme
from llm_parity.engines.protocol import ChosenKernel, WeightSource
from llm_parity.errors import SetupError
from llm_parity.records.coverage import Arithmetic, Kernel
from llm_parity.records.internals import WeightProbe

_TRIED = 3
"""Modules of each kind. One whose weights are wrong fits no arithmetic, and the others then speak for it."""
_MOST_MISFIT = 0.005
"""Rounding the answer to bfloat16 gives about 0.003. Rounding the rows to 8 bits changes it by 0.01 or more."""


def kernels_of(source: WeightSource, model: Checkpoint, inflight: Scheme | None) -> tuple[Kernel, ...]:
    """Return the engine's kernels, each with the arithmetic that fits it.

    Where nothing fits, a kernel is held to the size of the error that its scheme allows.
    """
    chosen, alike = source.kernels, defaultdict(list)
    for candidate in chosen:
        alike[_kind_of(candidate, model, inflight)].append(candidate)
    fitted = {
        kind: next(filter(None, (_fitting(candidate, model, inflight) for candidate in group[:_TRIED])), None)
        for kind, group in alike.items()
    }
    kernels = (
        candidate.kernel.but(arithmetic=fitted[_kind_of(candidate, model, inflight)] or candidate.kernel.arithmetic)
        for candidate in chosen
    )
    return tuple(
        kernel if _can_be_copied(kernel, model, inflight) else kernel.but(arithmetic="unknown") for kernel in kernels
    )


def _weights(kernel: Kernel, model: Checkpoint, inflight: Scheme | None) -> KernelWeights:
    return KernelWeights(model, (kernel,), inflight)


def _scheme(kernel: Kernel, model: Checkpoint, inflight: Scheme | None) -> Scheme | None:
    weights = _weights(kernel, model, inflight)
    return None if kernel.cache else next(filter(None, map(weights.quantisation, weights.tensors)), None)


def _kind_of(chosen: ChosenKernel, model: Checkpoint, inflight: Scheme | None) -> tuple[object, ...]:
    """Return a key for kernels that compute alike.

    An engine chooses its way by the kernel, the scheme and the shape.
    """
    if not chosen.samples or not (scheme := _scheme(chosen.kernel, model, inflight)):
        return (chosen.kernel.name,)
    rounding = scheme.activations and (scheme.activations.grid, scheme.activations.is_static)
    return chosen.kernel.name, scheme.grid, rounding, *map(model.expected.get, chosen.kernel.tensors)


def _can_be_copied(kernel: Kernel, model: Checkpoint, inflight: Scheme | None) -> bool:
    """Return whether the reference can copy this kernel.

    Activations in 4 bits have two levels of scales. Experts in one tensor are quantised in flight one by one.
    """
    scheme = _scheme(kernel, model, inflight)
    if kernel.experts and inflight:
        return all(len(model.expected[name]) <= 2 for name in _weights(kernel, model, inflight).tensors)
    return not (scheme and scheme.activations and scheme.activations.grid.bits < 8)


def _fitting(chosen: ChosenKernel, model: Checkpoint, inflight: Scheme | None) -> Arithmetic | None:
    scheme = _scheme(chosen.kernel, model, inflight) if chosen.samples else None
    if scheme is None or scheme.grid is None:
        return None
    try:
        misfits = {
            arithmetic: max(
                _misfit(probe, chosen.kernel.but(arithmetic=arithmetic), model, inflight) for probe in chosen.samples
            )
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
        if may_saturate(scheme):
            kinds.append("saturating")
        if activations.grid.kind == "e4m3" and activations.grid.columns:
            kinds.append("power-of-two")
    return [*kinds, "weights-only", "roughly-int8", "roughly-fp8"]


def _misfit(probe: WeightProbe, kernel: Kernel, model: Checkpoint, inflight: Scheme | None) -> float:
    """Return how badly the arithmetic fits.

    Apart from each output's scale: a wrong one is a fault for the audit to find, and no kind of arithmetic.
    """
    weights = _weights(kernel, model, inflight)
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
