"""The values of a model's parameters, from the tensors in its files."""

from typing import Any

import torch

from llm_parity.checkpoints.conversions import Conversions
from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.weights import Weights
from llm_parity.errors import SetupError


class ParameterReader:
    def __init__(self, model: Any, layout: Layout, weights: Weights) -> None:
        self._layout, self._weights, self._conversions = layout, weights, Conversions(model)
        self._tied: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", {}))
        self._groups = self._conversions.groups(layout.converted)
        self._tensors = {target: name for name, target in reversed(layout.parameters.items())}
        self._firsts = {first: first for first in self._groups}
        if model.state_dict().keys() - self._tensors.keys():  # Some tensors are split into several parameters.
            for first, patterns in self._groups.items():
                if all(name in layout.expected for name in patterns):
                    self._firsts |= dict.fromkeys(self._conversions.convert(first, patterns, self._shape_only), first)

    def _shape_only(self, tensor: str) -> torch.Tensor:
        return torch.empty(self._layout.expected[tensor], device="meta")

    def is_converted(self, parameter: str) -> bool:
        return parameter in self._firsts

    def tied_to(self, parameter: str) -> str | None:
        return self._tied.get(parameter)

    def tensor_of(self, parameter: str) -> str:
        """Return the parameter's tensor, or the first where several are fused."""
        return self._tensors.get(self._firsts.get(parameter, parameter), parameter)

    def read(self, parameter: str) -> torch.Tensor | None:
        """Return None where the files lack it."""
        if first := self._firsts.get(parameter):
            return self._conversions.convert(first, self._groups[first], self._read_or_zeros)[parameter]
        values = self.read_tensor(self.tensor_of(parameter))
        source = self.tied_to(parameter)
        return self.read(source) if values is None and source else values

    def read_tensor(self, tensor: str) -> torch.Tensor | None:
        values = self._weights.get(tensor)
        if values is not None and tensor in self._layout.transposed and self._weights.quantisation(tensor):
            return values.T
        return values

    def _read_or_zeros(self, tensor: str) -> torch.Tensor:
        values, shape = self.read_tensor(tensor), self._layout.expected[tensor]
        if values is not None and values.shape != shape:
            raise wrong_shape(tensor, values, shape)
        return torch.zeros(shape) if values is None else values


def wrong_shape(tensor: str, values: torch.Tensor, shape: tuple[int, ...]) -> SetupError:
    return SetupError(f"{tensor} has shape {list(values.shape)}, and the model needs {list(shape)}.")
