"""What the probes need to know of the engine that they are in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Undo = Callable[[], None]
See = Callable[[torch.Tensor], None]
Step = list[tuple[str, int, int, int]]
"""Request id, first position, number of rows and how many of those are drafts, in the order of the rows."""


@dataclass(frozen=True)
class Share:
    """Some outputs of a matrix, as one rank holds them."""

    first_row: int
    response: torch.Tensor


class Host(Protocol):
    model: Any
    rank: int
    dtype: torch.dtype
    device: torch.device

    def watch_steps(self, see: Callable[[Callable[[], Step]], None]) -> Undo:
        """`see` is called before each step, with a way to get its rows."""

    def watch_inputs(self, see: Callable[[Callable[[], tuple[list[int], list[int]]]], None]) -> Undo:
        """`see` gets a way to read the tokens and the positions that the model is given."""

    def watch_logits(self, see: See) -> Undo:
        """A row for each request of the step and for each draft. The engine chooses from them as `see` leaves them."""

    def watch_operand(self, block: Any, part: str, see: See) -> Undo | None:
        """None where the block has no kernel that takes it."""

    def watch_choice(self, holder: Any, see: See) -> Undo | None: ...

    def describe(self, module: Any) -> dict[str, Any]:
        """`is_matrix`, `pieces`, `kernel` and the like, where they apply. See `Module` in the harness."""

    def naming(self, tensors: list[str]) -> dict[str, Any]:
        """What the engine itself says about its names: `packed` and `mapped`."""

    def columns(self, module: Any) -> tuple[int, int, int]:
        """The first and the end of the inputs that this rank's matrix takes, and the number of all."""

    def multiply(self, module: Any, rows: torch.Tensor, adapter: int | None) -> torch.Tensor | None:
        """Without the bias. With an adapter it is only what that adds, or None where that is not to be had."""

    def shares(self, module: Any, outputs: torch.Tensor) -> list[Share]:
        """Where this rank's outputs lie among those of the whole matrix."""

    def ask_experts(self, holder: Any, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Each row goes to one expert."""

    def expert_tensors(self, holder: Any) -> list[torch.Tensor]:
        """This rank's share of the routed experts' parameters, in any packing."""

    def watch_truncating_kernels(self, see: Callable[[], None]) -> Undo | None:
        """`see` is called at each compiled kernel of a build that cuts bits off. None for any other build."""


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Puts `wrapper` around one object's method."""
    original, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))
    return lambda: setattr(owner, name, original) if was_own else delattr(owner, name)


def unwrapped(module: Any) -> Any:
    """Both engines put an adapter around the module that it adapts."""
    return getattr(module, "base_layer", module)
