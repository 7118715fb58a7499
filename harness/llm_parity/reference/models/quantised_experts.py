"""Rounds the rows that go into each matrix of quantised experts, as their kernel does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from llm_parity.checkpoints.schemes.activations import rounded_rows
from llm_parity.checkpoints.schemes.scheme import Activations

_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__)


def run_rounding_inputs(
    experts: Any, schemes: dict[str, Activations], forward: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """Run the experts. `schemes` says how the input of each of the module's parameters is rounded."""
    with _RoundedInputs({_storage_of(getattr(experts, leaf)): how for leaf, how in schemes.items()}):
        return forward(*args, **options)


def _storage_of(values: torch.Tensor) -> int:
    return int(values.untyped_storage().data_ptr())


class _RoundedInputs(TorchFunctionMode):
    """transformers keeps all experts in one parameter, and multiplies by slices of it."""

    def __init__(self, by_storage: dict[int, Activations]) -> None:
        super().__init__()
        self._by_storage = by_storage

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and args[0].numel() and (how := self._by_storage.get(_storage_of(args[1]))):
            args = (rounded_rows(how, args[0]), *args[1:])
        return function(*args, **(kwargs or {}))
