"""Rounds the KV cache, and the FP32 reference's activations, as the engine's kernels do.

The same-dtype reference's projections always round theirs.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from llm_parity.checkpoints.schemes.activations import NUDGE, rounded_rows, saturation
from llm_parity.checkpoints.schemes.scheme import Activations, Scheme
from llm_parity.records.trace import Tap
from llm_parity.reference.models.arithmetic import matrix_of
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass, current_pass
from llm_parity.reference.models.quantised_experts import run_rounding_inputs
from llm_parity.reference.models.taps import watching_operands
from llm_parity.reference.models.wrapping import wrapped


@contextlib.contextmanager
def rounding_as_served(side: LayerwiseModel, watching: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Round activations and the KV cache as the engine does.

    An observer sees rows before they are rounded, and those that it puts in their place are rounded too.
    """
    with contextlib.ExitStack() as stack:
        for name, (module, scheme) in () if side.is_same_dtype else side.rounding.items():
            stack.enter_context(wrapped(module, partial(_project, name, module, scheme)))
        for name, schemes in () if side.is_same_dtype else side.rounding_experts.items():
            stack.enter_context(wrapped(side.module(name), partial(_run_experts, name, side.module(name), schemes)))
        stack.enter_context(watching)
        for block in side.caches:
            stack.enter_context(watching_operands(side, block, _cached))
        yield


def known_exactly(side: LayerwiseModel, taps: list[Tap]) -> set[str]:
    """Return the modules where replay has the engine's own rows, and knows how its kernel rounds them."""
    exact = [name for name, (_, scheme) in side.rounding.items() if scheme.activations and scheme.activations.is_exact]
    tapped, caches = set(taps), [block for block, operands in side.caches.items() if operands["keys"].is_exact]
    return {*(name for name in exact if Tap(name, "input") in tapped), *caches}


def everywhere(side: LayerwiseModel) -> set[str]:
    return {*side.rounding, *side.rounding_experts, *side.caches}


def _cached(forward_pass: Pass, tap: Tap, rows: torch.Tensor) -> torch.Tensor | None:
    how = next((how for part, how in forward_pass.side.caches[tap.module].items() if part == tap.part), None)
    if how is None or not (forward_pass.side.is_same_dtype or tap.module in forward_pass.rounds):
        return None
    # With a scale of one, no last bit decides a tie.
    return rounded_rows(how, rows, 0.0 if how.scale == 1 else -NUDGE if forward_pass.side.is_same_dtype else NUDGE)


def _project(name: str, module: Any, scheme: Scheme, forward: Callable[..., Any], rows: torch.Tensor) -> torch.Tensor:
    if name not in current_pass().rounds or scheme.activations is None:
        return forward(rows)
    return forward(rounded_rows(scheme.activations, rows, NUDGE)) + saturation(scheme, rows, matrix_of(module), NUDGE)


def _run_experts(
    name: str, experts: Any, schemes: dict[str, Activations], forward: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    if name not in current_pass().rounds:
        return forward(*args, **options)
    return run_rounding_inputs(experts, schemes, forward, *args, **options)
