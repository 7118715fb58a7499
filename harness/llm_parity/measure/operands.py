"""The engine's queries, keys and values, in the form that the reference's attention takes them.

Two honest implementations may order the rotated elements of a head differently, or scale the queries before the kernel
and not in it. No such form can hide a fault: the reference attends with what comes of it, and its output is judged too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from llm_parity.records.trace import Tap

_MOST_MISFIT = 0.3


@dataclass(frozen=True)
class Form:
    order: torch.Tensor | None = None
    factor: float = 1.0

    def apply(self, heads: torch.Tensor) -> torch.Tensor:
        ordered = heads if self.order is None else heads[..., self.order.to(heads.device)]
        return ordered if self.factor == 1 else ordered.float() * self.factor


AS_IT_IS = Form()


class Forms(dict[Tap, Form | None]):
    """The form of each operand that replay has met. None where the engine's rows are unrelated to the reference's."""

    def __init__(self, if_unrelated: Form | None = None) -> None:
        super().__init__()
        self.if_unrelated = if_unrelated


def tap_for(operand: Tap, taps: set[Tap]) -> Tap | None:
    """Return the engine's tap that answers to an operand of the reference."""
    shared = Tap(operand.module, "shared-keys")
    return operand if operand in taps else shared if operand.part == "keys" and shared in taps else None


def comparable(
    tap: Tap, shares: list[torch.Tensor], reference_rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the engine's rows and the reference's, in one shape and split by head.

    None where they have no such shape.
    """
    if tap.part == "shared-keys":
        return shares[0][:, None], reference_rows[:, :1, -shares[0].shape[1] :]
    heads, size = reference_rows.shape[1:]
    copies = max(1, len(shares) // heads)  # Where key heads are too few, ranks hold copies.
    joined = torch.cat(shares[::copies], 1)
    if joined.shape[1] % heads or joined.shape[1] < heads * size:
        return None
    return joined.unflatten(1, (heads, -1))[..., :size], reference_rows  # Values may be padded to the size of the keys.


def in_place_of(reference_rows: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
    """Return the reference's rows with the engine's in place. Shared keys are the end of each head."""
    rows = reference_rows.clone()
    rows[..., -heads.shape[2] :] = heads
    return rows


def fitting_form(engine: torch.Tensor, reference_rows: torch.Tensor, config: Any) -> Form | None:
    """Find how the engine lays the rows out, from those at position 0, which RoPE leaves alone.

    None if they are unrelated.
    """

    def misfit(form: Form) -> float:
        return float((form.apply(engine).to(reference_rows.dtype) - reference_rows).norm() / reference_rows.norm())

    usual = misfit(AS_IT_IS)
    if not 0.02 < usual < float("inf"):  # What is not a number is the engine's error, and is scored.
        return AS_IT_IS
    best = min(_other_forms(reference_rows.shape[2], config), key=misfit)
    if misfit(best) < min(usual / 2, _MOST_MISFIT):
        return best
    return AS_IT_IS if usual < _MOST_MISFIT else None


def _other_forms(size: int, config: Any) -> Iterator[Form]:
    yield from (Form(factor=size**-0.5), Form(factor=size**0.5))
    named = [getattr(config, name, None) for name in ("qk_rope_head_dim", "rotary_dim")]
    for count in {size, size // 2, size // 4, *filter(None, named)}:
        for start in {0, size - count} if 2 < count <= size and count % 2 == 0 else ():
            for shape in ((-1, 2), (2, -1)):  # From pairs side by side to two halves, and back.
                order = torch.arange(size)
                order[start : start + count] = order[start : start + count].view(shape).T.flatten()
                yield Form(order)
