"""Runs the reference as if its config said something else, on the weights that it has loaded anyway.

What a field does is read off two models without weights, one built with the field changed. So no table of
architectures is needed.
"""

import contextlib
import copy
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, Pass

REMOVED = object()
"""The value of a key that is taken out of its dictionary."""
_PLAIN = (bool, int, float, str, list, tuple, dict, type(None))


@dataclass(frozen=True)
class Change:
    """A new value for an entry of a dictionary: a module's attributes, buffers or children, or a config's fields."""

    holder: dict[str, Any]
    key: str
    value: Any


@contextlib.contextmanager
def applied(changes: list[Change]) -> Iterator[None]:
    before = [change.holder[change.key] for change in changes]
    for change in changes:
        change.holder[change.key] = change.value
    try:
        yield
    finally:
        for change, value in zip(changes, before, strict=True):
            change.holder[change.key] = value


class ChangedPass(Pass):
    """A fed pass that has the changes in place whenever it runs."""

    def __init__(
        self, side: LayerwiseModel, padded: PaddedBatch, rounds: Container[str], changes: list[Change]
    ) -> None:
        super().__init__(side, padded, True, rounds)
        self._changes = changes
        self.has_failed = False
        """The model cannot run with these changes."""

    def switch(self, *args: Any, **options: Any) -> Any:
        try:
            with applied(self._changes):
                return super().switch(*args, **options)
        except Exception:
            self.has_failed = True
            return None


class ConfigChanges:
    """Finds the changes that a field's value makes to the first `depth` layers, and to all around the layers."""

    def __init__(self, side: LayerwiseModel, depth: int) -> None:
        self._side, self._config = side, copy.deepcopy(side.model.config)
        with contextlib.suppress(AttributeError, NotImplementedError):  # A few configs derive it from a list.
            self._config.get_text_config().num_hidden_layers = depth
        self._usual = side.skeleton(copy.deepcopy(self._config))
        configs = (getattr(module, "config", None) for module in side.model.modules())
        self._live_configs = list(
            {id(config): config for config in configs if type(config) is type(side.config)}.values()
        )

    def of(self, path: tuple[str, ...], value: Any) -> list[Change] | None:
        """Return None where transformers refuses the value, or where it would take other weights."""
        config, field = copy.deepcopy(self._config), path[0]
        try:
            changed = _with_value(getattr(config.get_text_config(), field), path[1:], value)
            setattr(config.get_text_config(), field, changed)
            if len(path) > 1:  # transformers would fill the key in again from a field of its name.
                vars(config.get_text_config()).pop(path[-1], None)
            model = self._side.skeleton(config)
        except Exception:
            return None
        if _shapes(model) != _shapes(self._usual):
            return None
        in_configs = [Change(vars(live), field, changed) for live in self._live_configs if field in vars(live)]
        return [*in_configs, *self._differences(self._usual, model, self._side.model)]

    def _differences(self, usual: nn.Module, changed: nn.Module, live: nn.Module) -> Iterator[Change]:
        live = getattr(live, "base_layer", live)
        for key, value in vars(changed).items():
            is_setting = not key.startswith("_") and isinstance(value, _PLAIN) and key in vars(live)
            if is_setting and repr(value) != repr(vars(usual).get(key)):
                yield Change(vars(live), key, value)
        for key in changed._non_persistent_buffers_set & usual._buffers.keys() & live._buffers.keys():
            old, new = usual._buffers[key], changed._buffers[key]
            if old is not None and new is not None and not torch.equal(old, new):
                yield Change(live._buffers, key, new)
        for key in changed._modules.keys() & usual._modules.keys() & live._modules.keys():
            old_child, child, live_child = usual._modules[key], changed._modules[key], live._modules[key]
            if old_child is None or child is None or live_child is None:
                continue
            if type(child) is type(old_child):
                yield from self._differences(old_child, child, live_child)
            elif not _shapes(child):
                yield Change(live._modules, key, child)


def _with_value(old: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    inner = _with_value(old.get(path[0]), path[1:], value)
    return {key: item for key, item in (old | {path[0]: inner}).items() if item is not REMOVED}


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in module.named_parameters(remove_duplicate=False)}
