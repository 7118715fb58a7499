"""Opens a model at some points: an observer sees the rows there, and may put others in their place."""

import contextlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from llm_parity.checkpoints.anatomy import calls_attention_kernel
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass, current_pass, first_tensor, with_first_tensor, wrapped

See = Callable[[Pass, Tap, torch.Tensor], torch.Tensor | None]
"""Gets a copy of the real rows. Those of an operand are split by head."""
_NAME = "llm_parity"


@contextlib.contextmanager
def watching(side: LayerwiseModel, taps: list[Tap], see: See) -> Iterator[None]:
    parts: dict[str, set[str]] = defaultdict(set)
    for tap in taps:
        parts[tap.module].add(tap.part)
    with contextlib.ExitStack() as stack:
        for name, wanted in parts.items():
            module = side.module(name)
            if "queries" in wanted:
                stack.enter_context(watching_operands(side, name, see))
            adds_residual = list(inspect.signature(type(module).forward).parameters)[2:3] == ["residual"]
            stack.enter_context(wrapped(module, partial(_around, name, wanted, see)))
            if adds_residual:
                stack.enter_context(wrapped(module, _with_sum_apart))
        yield


@contextlib.contextmanager
def watching_operands(side: LayerwiseModel, block: str, see: See) -> Iterator[None]:
    """Of several observers, the one that came first sees them first."""
    with contextlib.ExitStack() as stack:
        for inner in filter(calls_attention_kernel, side.module(block).modules()):
            stack.enter_context(wrapped(inner, partial(_with_open_kernel, inner, block, see)))
        yield


def _around(name: str, parts: set[str], see: See, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    one = current_pass()
    for tap in (Tap(name, part) for part in ("stream", "input") if part in parts):
        given = args[0] if args else options["hidden_states"]
        if one.lane.holds(given) and (rows := see(one, tap, one.lane.take(given).flatten(1))) is not None:
            one.lane.put(given, rows)  # In place, since the layer keeps this very tensor for its residual sum.
    output = forward(*args, **options)
    if "output" in parts and one.lane.holds(own := first_tensor(output)):
        rows = see(one, Tap(name), one.lane.take(own).flatten(1))
        return output if rows is None else with_first_tensor(output, one.lane.put(own.clone(), rows))
    return output


def _with_sum_apart(forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A few blocks add the residual themselves. That is put off until their own output is seen."""
    if len(args) < 2:
        return forward(*args, **options)
    output = forward(args[0], torch.zeros_like(args[1]), *args[2:], **options)
    return with_first_tensor(output, first_tensor(output) + args[1])


def _with_open_kernel(
    module: Any, name: str, see: See, forward: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    one, usual = current_pass(), module.config._attn_implementation
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    outer = getattr(module, "parity_attend", None)
    kernel = outer or partial(AttentionInterface().get_interface(usual, eager), module)

    def attend(*given: Any, **settings: Any) -> Any:
        operands = []
        for part, own in zip(OPERANDS, given, strict=False):
            by_row = own.transpose(1, 2)
            rows = see(one, Tap(name, part), one.lane.take(by_row)) if one.lane.holds(by_row) else None
            operands.append(own if rows is None else one.lane.put(by_row.clone(), rows).transpose(1, 2))
        return kernel(*operands, *given[3:], **settings)

    # The name is changed for this call only, since transformers also makes its masks by it.
    module.config._attn_implementation_internal, module.parity_attend = _NAME, attend
    try:
        return forward(*args, **options)
    finally:
        module.config._attn_implementation_internal, module.parity_attend = usual, outer


AttentionInterface.register(_NAME, lambda module, *operands, **settings: module.parity_attend(*operands, **settings))
