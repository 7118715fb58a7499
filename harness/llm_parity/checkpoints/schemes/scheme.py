"""How one tensor is quantised."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

Storage = Literal["bnb-4bit", "bnb-int8", "gguf", "codes", "packed", "awq", "gptq", "gptq_v2", "fp4", "fp4-blocks"]


@dataclass(frozen=True)
class Grid:
    """The numbers that values are rounded to, and which values share a scale."""

    kind: Literal["int", "e4m3", "e5m2", "e2m1"]
    bits: int
    rows: int = 1
    """How many rows share a scale. Zero stands for all, here and in `columns`."""
    columns: int = 0
    is_symmetric: bool = True
    truncates: bool = False
    """It rounds toward zero, and not to nearest."""
    power_of_two: bool = False
    """Each scale is rounded up to one."""

    def counts(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return how many scales a matrix has, down and across."""
        return -(-shape[0] // (self.rows or shape[0])), -(-shape[1] // (self.columns or shape[1]))


@dataclass(frozen=True)
class Activations:
    """How a kernel rounds the rows that it is given."""

    grid: Grid
    is_static: bool = False
    scale: float | None = None
    """The static one, once it has been read."""
    zero: float = 0.0
    outlier: float | None = None
    """Values from this size on are not rounded."""
    is_exact: bool = False
    """The kernel is known to round just so. Otherwise this gives only the size of its error."""
    saturates: bool = False
    """It sums each two neighbouring products in 16 bits, and cuts off what does not fit."""


@dataclass(frozen=True)
class Scheme:
    storage: Storage
    grid: Grid | None = None
    """None where the format's own library decodes it."""
    activations: Activations | None = None
    compute_dtype: str | None = None
    """Where the kernel has one of its own, whatever the model's."""
    most_error: float | None = None
    """With no grid: the most that honest rounding changes a tensor, relative to its size."""
    row_scales: torch.Tensor | None = field(default=None, compare=False)
    """For a kernel that saturates, which it does in whole numbers."""


BNB_4BIT = Scheme("bnb-4bit", compute_dtype="bfloat16", most_error=0.3)
# The engine also spares columns that are outliers in other rows of its batch, which only lowers its error.
BNB_INT8 = Scheme("bnb-int8", None, Activations(Grid("int", 8), outlier=6.0), "bfloat16", most_error=0.1)

_FP8_BY_TOKEN = Activations(Grid("e4m3", 8))
_FP8_BY_TENSOR = Scheme("codes", Grid("e4m3", 8, rows=0), _FP8_BY_TOKEN)
IN_FLIGHT = {
    "fp8": _FP8_BY_TENSOR,
    "fp8_per_tensor": _FP8_BY_TENSOR,
    "fp8_per_channel": Scheme("codes", Grid("e4m3", 8), _FP8_BY_TOKEN),
}
"""What vLLM makes of an unquantised model, by its argument `quantization`."""
CACHES = {"fp8": Grid("e4m3", 8), "fp8_e4m3": Grid("e4m3", 8), "fp8_e5m2": Grid("e5m2", 8)}
"""By its argument `kv_cache_dtype`."""
