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
from llm_parity.reference.models.passes import Pass, current_pass
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped

See = Callable[[Pass, Tap, torch.Tensor], torch.Tensor | None]
"""Gets a copy of the real rows. Those of an operand are split by head."""
Attend = Callable[..., Any]
"""Gets the kernel, and then its arguments: queries, keys, values and the mask, with heads before rows."""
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
    """Show `see` a block's queries, keys and values. Of several observers, the one that came first sees them first."""
    with around_kernel(side, block, partial(_show_operands, block, see)):
        yield


@contextlib.contextmanager
def attending_to_earlier_rows(side: LayerwiseModel) -> Iterator[None]:
    """Put the keys and values from before a span in front of its own. It must come after every observer."""
    with contextlib.ExitStack() as stack:
        for block in side.layout.attention_blocks:
            stack.enter_context(around_kernel(side, block, partial(_with_earlier_rows, block)))
        yield


@contextlib.contextmanager
def around_kernel(side: LayerwiseModel, block: str, attend: Attend) -> Iterator[None]:
    """Call `attend` in place of a block's attention kernel. Of several, the last is the nearest to the kernel."""
    with contextlib.ExitStack() as stack:
        for inner in filter(calls_attention_kernel, side.module(block).modules()):
            stack.enter_context(wrapped(inner, partial(_with_open_kernel, inner, attend)))
        yield


def _around(name: str, parts: set[str], see: See, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    forward_pass = current_pass()
    for tap in (Tap(name, part) for part in ("stream", "input") if part in parts):
        inputs = args[0] if args else options["hidden_states"]
        if (
            forward_pass.padded.holds(inputs)
            and (rows := see(forward_pass, tap, forward_pass.padded.take(inputs).flatten(1))) is not None
        ):
            forward_pass.padded.put(
                inputs, rows
            )  # In place, since the layer keeps this very tensor for its residual sum.
    output = forward(*args, **options)
    if "output" in parts and forward_pass.padded.holds(output_rows := first_tensor(output)):
        rows = see(forward_pass, Tap(name), forward_pass.padded.take(output_rows).flatten(1))
        return output if rows is None else with_first_tensor(output, forward_pass.padded.put(output_rows.clone(), rows))
    return output


def _with_sum_apart(forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Run a block. A few blocks add the residual themselves. That is put off until their own output is seen."""
    if len(args) < 2:
        return forward(*args, **options)
    output = forward(args[0], torch.zeros_like(args[1]), *args[2:], **options)
    return with_first_tensor(output, first_tensor(output) + args[1])


def _show_operands(block: str, see: See, kernel: Callable[..., Any], /, *tensors: Any, **settings: Any) -> Any:
    forward_pass, operands = current_pass(), []
    padded = forward_pass.padded
    for part, operand in zip(OPERANDS, tensors, strict=False):
        by_row = operand.transpose(1, 2)
        rows = see(forward_pass, Tap(block, part), padded.take(by_row)) if padded.holds(by_row) else None
        operands.append(operand if rows is None else padded.put(by_row.clone(), rows).transpose(1, 2))
    return kernel(*operands, *tensors[3:], **settings)


def _with_earlier_rows(block: str, kernel: Callable[..., Any], /, *tensors: Any, **settings: Any) -> Any:
    padded, operands = current_pass().padded, list(tensors)
    if padded.first_position and padded.earlier:
        for at in (1, 2):
            own = tensors[at]
            earlier = padded.earlier(Tap(block, OPERANDS[at]), own[0].transpose(0, 1))[: padded.first_position]
            operands[at] = torch.cat([earlier.to(own).transpose(0, 1)[None], own], 2)
    return kernel(*operands, **settings)


def _with_open_kernel(module: Any, attend: Attend, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    usual = module.config._attn_implementation
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    outer = getattr(module, "parity_attend", None)
    kernel = outer or partial(AttentionInterface().get_interface(usual, eager), module)
    # The name is changed for this call only, since transformers also makes its masks by it.
    module.config._attn_implementation_internal, module.parity_attend = _NAME, partial(attend, kernel)
    try:
        return forward(*args, **options)
    finally:
        module.config._attn_implementation_internal, module.parity_attend = usual, outer


AttentionInterface.register(_NAME, lambda module, *operands, **settings: module.parity_attend(*operands, **settings))
