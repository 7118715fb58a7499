"""What a quantised kernel makes of the rows that it is given."""

import torch

from llm_parity.checkpoints.schemes.rounding import codes_of, fitted
from llm_parity.checkpoints.schemes.scheme import Activations, Scheme

NUDGE = 2.0**-21
"""Many 16-bit values lie halfway between two codes, and a kernel's last bit decides which they get. So the FP32
scale is this much too large and the same-dtype reference's this much too small, and the floor has what that decides."""
_VALUES_AT_ONCE = 2**18


def _encoded(how: Activations, rows: torch.Tensor, nudge: float) -> tuple[torch.Tensor, ...]:
    """Return the codes, their zero points and their scales."""
    scales, zeros = (how.scale, how.zero) if how.scale else fitted(how.grid, rows)
    scaled = rows / (scales * (1 + nudge) if how.is_exact else scales)
    return codes_of(how.grid, scaled, zeros), torch.as_tensor(zeros), torch.as_tensor(scales)


def rounded_rows(how: Activations, rows: torch.Tensor, nudge: float = 0.0) -> torch.Tensor:
    flat = rows.flatten(0, -2).float()
    outliers = None if how.outlier is None else flat.abs() >= how.outlier
    codes, zeros, scales = _encoded(how, flat if outliers is None else flat.masked_fill(outliers, 0), nudge)
    values = (codes - zeros) * scales
    return (values if outliers is None else torch.where(outliers, flat, values)).view(rows.shape).to(rows.dtype)


def may_saturate(scheme: Scheme) -> bool:
    """Return whether its products are of 8-bit whole numbers, along whole rows."""
    has_int_rows = scheme.activations is not None and scheme.activations.grid.kind == "int"
    return has_int_rows and scheme.grid is not None and (scheme.grid.bits, scheme.grid.columns) == (8, 0)


def saturation(scheme: Scheme, rows: torch.Tensor, weight: torch.Tensor, nudge: float = 0.0) -> torch.Tensor | float:
    """Return what a saturating kernel's product has beyond the true one.

    It adds 128 to each code of the input, and sums each two neighbouring products in 16 bits. Only two large weights of
    one sign can overflow that, so only those pairs are tried.
    """
    if scheme.activations is None or not scheme.activations.saturates or scheme.row_scales is None:
        return 0.0
    codes, _, scales = _encoded(scheme.activations, rows.flatten(0, -2).float(), nudge)
    steps = scheme.row_scales.to(weight.device)
    pairs = (weight.float() / steps).nan_to_num(0, 0, 0).round().unflatten(1, (-1, 2))
    outputs, places = (pairs.sum(2).abs() > 128).nonzero(as_tuple=True)
    shifted, lost = (codes + 128).T.contiguous(), codes.new_zeros(len(weight), len(codes))
    at_once = max(1, _VALUES_AT_ONCE // len(codes))
    for output, place in zip(outputs.split(at_once), places.split(at_once), strict=True):
        first, second = pairs[output, place].split(1, 1)
        sums = shifted[2 * place].mul_(first).addcmul_(shifted[2 * place + 1], second)
        lost.index_add_(0, output, sums.clamp(-(2**15), 2**15 - 1).sub_(sums))
    return ((lost * steps).T * scales).view(*rows.shape[:-1], -1)
