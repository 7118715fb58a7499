"""What the probes need to know of the engine that they are in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from .messages import ModuleInfo, Naming


class Span(NamedTuple):
    """The rows that one request has in a step."""

    request_id: str
    first_position: int
    rows: int
    speculative_rows: int


Undo = Callable[[], None]
See = Callable[[torch.Tensor], None]
ReadStep = Callable[[], list[Span]]
"""Returns the spans in the order of their rows."""
ReadInputs = Callable[[], tuple[list[int], list[int]]]
"""Returns the tokens and the positions that the model is given."""


@dataclass(frozen=True)
class FinishedStep:
    """What the runner holds once the model has run."""

    tokens: torch.Tensor
    positions: torch.Tensor
    hidden_states: torch.Tensor
    slots: dict[str, torch.Tensor]
    """Each row's place in the KV cache, by attention layer."""


ReadRows = Callable[[FinishedStep, list[int]], torch.Tensor]


@dataclass(frozen=True)
class Shard:
    """Some outputs of a matrix, as one rank holds them."""

    first_row: int
    outputs: torch.Tensor


ImageKey = tuple[str, int]
"""A request's id, and the number of an image in it."""


class TowerWatcher(Protocol):
    def note_pixels(self, image: ImageKey, pixels: torch.Tensor) -> None: ...

    def begin_call(self) -> None: ...

    def end_call(self, images: list[ImageKey]) -> None:
        """These are the images that the tower has just run on, in the order of their rows."""


@runtime_checkable
class HasTower(Protocol):
    """A host whose engine takes images."""

    def watch_tower(self, watcher: TowerWatcher) -> list[Undo]: ...


class Host(Protocol):
    model: Any
    rank: int
    dtype: torch.dtype
    device: torch.device

    def watch_steps(self, see: Callable[[ReadStep], None]) -> Undo:
        """Call `see` before each step."""

    def watch_inputs(self, see: Callable[[ReadInputs], None]) -> Undo:
        """Call `see` before each forward pass."""

    def watch_step_ends(self, see: Callable[[Callable[[], FinishedStep]], None]) -> Undo:
        """Call `see` after each step that ran the model, before its blocks of the cache can be used again."""

    def reader(self, module: Any, part: str) -> ReadRows:
        """Return what reads a tap after a step. Raise NotApplicableError where it cannot be read."""

    def watch_logits(self, see: See) -> Undo:
        """Give `see` a row for each request and speculative token. The engine samples from what `see` leaves."""

    def watch_operand(self, block: Any, part: str, see: See) -> Undo | None:
        """Watch the queries, keys or values of an attention kernel. Return None where the block has no such kernel."""

    def watch_choice(self, moe_block: Any, see: See) -> Undo | None:
        """Watch the ids of each row's experts. Return None where they cannot be seen."""

    def watch_truncating_kernels(self, see: Callable[[], None]) -> Undo | None:
        """Call `see` at each compiled kernel of a build that truncates. Return None for any other build."""

    def describe(self, module: Any) -> ModuleInfo:
        """Return all but `tensors` and `length`, which need no knowledge of the engine."""

    def naming(self, tensors: list[str]) -> Naming: ...

    def columns(self, module: Any) -> tuple[int, int, int]:
        """Return the first and the end of the inputs that this rank's matrix takes, and the number of all."""

    def multiply(self, module: Any, rows: torch.Tensor, adapter: int | None) -> torch.Tensor | None:
        """Leave out the bias. With an adapter, return only what that adds, or None where that is not to be had."""

    def shards(self, module: Any, outputs: torch.Tensor) -> list[Shard]:
        """Return where this rank's outputs lie among those of the whole matrix."""

    def inverse_of_loading(self, name_in_files: str, leaf: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Return what gives the stored values back, where the engine keeps a function of them.

        Raise NotApplicableError where nothing does.
        """

    def routes_in_kernel(self, moe_block: Any) -> bool:
        """Return whether one kernel both chooses the experts and runs them."""

    def run_experts(self, moe_block: Any, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Send each row to one expert."""

    def expert_tensors(self, moe_block: Any) -> list[torch.Tensor]:
        """Return this rank's shard of the routed experts' parameters, in any packing."""


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Put `wrapper` around one object's method. It gets the method as its first argument."""
    original, was_on_instance = getattr(owner, name), name in vars(owner)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))
    return lambda: setattr(owner, name, original) if was_on_instance else delattr(owner, name)


def unwrapped(module: Any) -> Any:
    """Return the module without the adapter that both engines put around it."""
    return getattr(module, "base_layer", module)
