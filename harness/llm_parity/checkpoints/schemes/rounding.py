"""Rounds a matrix to the nearest numbers of a grid."""

import torch

from llm_parity.checkpoints.schemes.scheme import Grid

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EIGHT_BITS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def largest(grid: Grid) -> float:
    if grid.kind in _EIGHT_BITS:
        return float(torch.finfo(_EIGHT_BITS[grid.kind]).max)
    return E2M1[-1] if grid.kind == "e2m1" else 2.0 ** (grid.bits - 1) - 1


def spread(
    grid: Grid, shared: torch.Tensor, shape: tuple[int, ...], groups: torch.Tensor | None = None
) -> torch.Tensor:
    """Return scales or zero points, so that they broadcast over the matrix.

    `groups` has each column's, if out of order.
    """
    shared = shared.reshape(grid.counts(shape))
    if grid.rows > 1:
        shared = shared.repeat_interleave(grid.rows, 0)[: shape[0]]
    if shared.shape[1] == 1:
        return shared
    return shared.repeat_interleave(grid.columns, 1)[:, : shape[1]] if groups is None else shared[:, groups.long()]


def fitted(grid: Grid, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
    """Return the scales and zero points that just cover the values, spread over them."""
    down, across = grid.counts(values.shape)
    rows, columns = grid.rows or values.shape[0], grid.columns or values.shape[1]
    padding = (0, across * columns - values.shape[1], 0, down * rows - values.shape[0])
    blocks = (torch.nn.functional.pad(values, padding) if any(padding) else values).reshape(down, rows, across, columns)
    if grid.is_symmetric:
        scales = blocks.abs().amax((1, 3)).clamp_min(1e-30) / largest(grid)
        return spread(grid, scales.log2().ceil().exp2() if grid.power_of_two else scales, values.shape), 0.0
    low, high = blocks.amin((1, 3)).clamp_max(0), blocks.amax((1, 3)).clamp_min(0)
    scales = (high - low).clamp_min(1e-30) / (2**grid.bits - 1)
    zeros = (-largest(grid) - 1 - low / scales).round()
    return spread(grid, scales, values.shape), spread(grid, zeros, values.shape)


def codes_of(grid: Grid, scaled: torch.Tensor, zeros: torch.Tensor | float = 0.0) -> torch.Tensor:
    """Return the nearest codes. `scaled` are values over their scales. Whole codes are signed."""
    top = largest(grid)
    if grid.kind == "int":
        return (scaled.round() + zeros).clamp(-top - 1, top)
    if grid.kind in _EIGHT_BITS:
        nearest = scaled.clamp(-top, top).to(_EIGHT_BITS[grid.kind])
        if grid.truncates:  # One code less is the next number toward zero.
            nearest = (nearest.view(torch.uint8) - (nearest.float().abs() > scaled.abs()).byte()).view(nearest.dtype)
        return nearest.to(scaled.dtype)
    sizes = scaled.new_tensor(E2M1)
    return sizes[torch.bucketize(scaled.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)].copysign(scaled)


def rounded(grid: Grid, values: torch.Tensor) -> torch.Tensor:
    scales, zeros = fitted(grid, values)
    return (codes_of(grid, values / scales, zeros) - zeros) * scales
