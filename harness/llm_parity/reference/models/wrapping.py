"""Stands in for a module's method for a while, and gets at the rows in its output."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch


def first_tensor(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def with_first_tensor(output: Any, values: torch.Tensor) -> Any:
    if isinstance(output, dict):
        changed = copy.copy(output)
        changed[next(iter(output))] = values
        return changed
    return values if isinstance(output, torch.Tensor) else (values, *output[1:])


@contextlib.contextmanager
def wrapped(module: Any, wrapper: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Call `wrapper` in place of the module's method, which it gets as its first argument."""
    original, was_own = getattr(module, method), method in vars(module)
    setattr(module, method, lambda *args, **options: wrapper(original, *args, **options))
    try:
        yield
    finally:
        if was_own:
            setattr(module, method, original)
        else:
            delattr(module, method)
