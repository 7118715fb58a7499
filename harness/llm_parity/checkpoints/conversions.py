"""How the tensors in files become a model's parameters. The rules are transformers' own."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from llm_parity.checkpoints.layout import Shapes


@dataclass(frozen=True)
class Route:
    """Equal for two keys that name the same tensor."""

    parameter: str
    """The first of them, where a tensor is split."""
    pattern: str | None
    """That of the converter. None where the tensor is at most renamed."""
    numbers: tuple[str, ...] = ()


class Conversions:
    def __init__(self, model: Any) -> None:
        self._model, self._state = model, dict.fromkeys(model.state_dict(), True)
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def route(self, key: str) -> Route | None:
        """Return None for a key that goes nowhere."""
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        if target not in self._state and key in self._state:
            target, pattern = key, None
        if target not in self._state:
            return None
        return Route(target, pattern, tuple(re.findall(r"\.(\d+)(?=\.)", key)) if pattern else ())

    def routes(self, keys: Iterable[str]) -> dict[str, Route]:
        return {key: route for key in sorted(keys, key=dot_natural_key) if (route := self.route(key))}

    def saved_shapes(self, stored: Shapes) -> Shapes:
        """Return what `save_pretrained` would write.

        Where the files have another form that transformers reads, that form.
        """
        state = {name: values.to("meta") for name, values in self._model.state_dict().items()}
        saved, in_files = self._reverted(state), self.routes(stored)
        usual = self.routes(saved)
        plain = {route.parameter for route in usual.values() if not route.pattern}
        if as_loaded := {route.parameter for route in in_files.values() if not route.pattern} - plain:
            saved = self._reverted({name: values for name, values in state.items() if name not in as_loaded})
            saved |= {name: tuple(state[name].shape) for name in sorted(as_loaded)}
            usual = self.routes(saved)
        patterns = {(route.parameter, route.pattern) for route in usual.values()}
        read_as_usual = {route.parameter for route in in_files.values() if (route.parameter, route.pattern) in patterns}
        others = {key: route.parameter for key, route in in_files.items() if route.parameter not in read_as_usual}
        replaced = set(others.values())
        saved = {
            name: shape for name, shape in saved.items() if name not in usual or usual[name].parameter not in replaced
        }
        # Some converters transpose a tensor only where it does not fit as it is.
        fitting = [
            key for key, route in in_files.items() if key in saved and stored[key] == state[route.parameter].shape
        ]
        return saved | {key: stored[key] for key in (*others, *(key for key in fitting if key in state))}

    def _reverted(self, state: dict[str, torch.Tensor]) -> Shapes:
        return {name: tuple(values.shape) for name, values in revert_weight_conversion(self._model, state).items()}

    def groups(self, tensors: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return, for each first parameter of a converter, its tensors, each with the pattern that it matches."""
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for name, route in self.routes(tensors).items():
            groups[route.parameter][name] = route.pattern or ""
        return groups

    def convert(
        self, first: str, patterns: dict[str, str], read: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Return the parameters that one group of tensors gives."""
        pattern = next(iter(patterns.values()))
        converter = copy.deepcopy([rule for rule in self._converters if pattern in rule.source_patterns][-1])
        for name, pattern in patterns.items():
            converter.add_tensor(first, name, pattern, partial(read, name))
        converted = converter.convert(first, model=self._model, config=self._model.config)
        return {name: values[0] if isinstance(values, list) else values for name, values in converted.items()}
