"""The values that quantised tensors stand for. Written from each format's description, never from an engine's code."""

from collections.abc import Mapping

import torch

from llm_parity.checkpoints.schemes.rounding import E2M1, spread
from llm_parity.checkpoints.schemes.scheme import Grid, Scheme

Parts = Mapping[str | None, torch.Tensor]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in its word each of eight neighbouring outputs lies."""


def decode(scheme: Scheme, shape: tuple[int, ...], parts: Parts) -> torch.Tensor:
    """Return the values, in float32. The parts must be as `parts_of` describes them."""
    grid = scheme.grid
    assert grid is not None
    if scheme.storage == "fp4-blocks":
        return (_fp4(parts[None]) * _powers(parts["weight_scale"])[..., None]).flatten(2).transpose(1, 2).contiguous()
    if scheme.storage == "fp4":
        scales, overall = parts["weight_scale"], parts.get("weight_global_scale")
        scales = _powers(scales) if overall is None else scales.float() / overall.float()
        return _fp4(parts[None]) * spread(grid, scales, shape)
    if scheme.storage in ("codes", "packed"):
        codes, zeros = _of_compressed_tensors(grid, shape, parts)
        scales, groups = parts["weight_scale"], parts.get("weight_g_idx")
    else:
        codes, zeros = _of_awq(parts) if scheme.storage == "awq" else _of_gptq(grid, scheme.storage, parts)
        codes, zeros = codes[: shape[0], : shape[1]], zeros[: shape[0]]
        scales, groups = parts["scales"].reshape(-1, shape[0]).T, parts.get("g_idx")
    if groups is not None and (groups == -1).all():  # It was never set.
        groups = None
    values = codes.float() if zeros is None else codes.float() - spread(grid, zeros.float(), shape, groups)
    return (values * spread(grid, scales.float(), shape, groups)).contiguous()


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack words along the last axis, the lowest bits first."""
    pieces = words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1, 1) >> torch.arange(
        0, 8, bits, dtype=torch.uint8
    )
    return (pieces & (2**bits - 1)).flatten(-2)


def _of_compressed_tensors(
    grid: Grid, shape: tuple[int, ...], parts: Parts
) -> tuple[torch.Tensor, torch.Tensor | None]:
    codes, zeros = parts[None], parts.get("weight_zero_point")

    def signed(words: torch.Tensor) -> torch.Tensor:
        return _unpacked(words, grid.bits).short() - 2 ** (grid.bits - 1)

    if zeros is not None and zeros.dtype == torch.int32:
        zeros = signed(zeros.reshape(len(zeros), -1).T).T[: shape[0]]
    return signed(codes)[:, : shape[1]] if codes.dtype == torch.int32 else codes, zeros


def _of_awq(parts: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    def in_order(words: torch.Tensor) -> torch.Tensor:
        return _unpacked(torch.atleast_2d(words), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    return in_order(parts[None]), in_order(parts["qzeros"])


def _of_gptq(grid: Grid, storage: str, parts: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    zeros = _unpacked(torch.atleast_2d(parts["qzeros"]), grid.bits).T.short()
    if storage == "gptq":  # The first version stores each zero point less one.
        zeros = (zeros + 1) % 2**grid.bits
    return _unpacked(parts[None].T, grid.bits), zeros


def _fp4(packed: torch.Tensor) -> torch.Tensor:
    return torch.tensor([*E2M1, *(-size for size in E2M1)])[_unpacked(packed, 4).int()]


def _powers(exponents: torch.Tensor) -> torch.Tensor:
    return torch.exp2(exponents.float() - 127)
