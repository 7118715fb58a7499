"""Counts how often each value occurs. The engine and the reference both use this."""

from collections.abc import Iterable

import torch

_BINS = 2**16


def histogram_of(tensors: Iterable[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Count by bits in `dtype`. Zeros are left out, since kernels pad with them and ranks share a bias by them."""
    counts = torch.zeros(_BINS, dtype=torch.int64)
    for values in (part.to(dtype) for tensor in tensors for part in tensor.detach()):
        kept = values[values.abs() >= torch.finfo(dtype).tiny]
        halves = kept.view(torch.int16).view(-1, dtype.itemsize // 2).int()
        counts += torch.bincount(halves.sum(1) % _BINS, minlength=_BINS).cpu()
    return counts
