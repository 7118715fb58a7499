"""Finds the engine's module for each of transformers', by names and by the tensors that each holds.

Numbers play no part: pairing by agreement would throw out the very block that is faulty.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from llm_parity.checkpoints.layout import Layout, is_within
from llm_parity.worker.parity_worker.probes.messages import ModuleInfo, ModuleTree

# Not every model class says that it fuses these.
_USUALLY_PACKED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "w13": ["w1", "w3"],
}


@dataclass(frozen=True)
class Place:
    """Where the engine holds a tensor of the files."""

    module: str
    leaf: str
    piece: int | None = None
    """Its rank among the tensors that are fused there."""


def tensors_to_pair(layout: Layout, with_towers: bool) -> list[str]:
    """Leave out the experts, which are probed as a whole."""
    experts = tuple(f"{mixture.experts}." for mixture in layout.mixtures.values())
    names = dict.fromkeys([*layout.expected, *{layout.head_tensor} & layout.parameters.keys()])
    kept = (name for name in names if with_towers or not layout.is_in_tower(name))
    return [name for name in kept if not layout.parameters[name].startswith(experts)]


class Pairing:
    def __init__(self, layout: Layout, tree: ModuleTree, tensors: list[str]) -> None:
        self.layout, self.tree, self.tensors = layout, tree, tensors
        self._layers = self._find_layers()
        self._held: dict[int | None, dict[str, None]] = {}
        """The engine's tensors, by layer. A matrix has a weight, however it keeps that."""
        for name, module in tree.modules.items():
            leaves = (*module.tensors, "weight") if module.is_matrix else module.tensors
            self._held.setdefault(self._layer_of(name), {}).update(dict.fromkeys(f"{name}.{leaf}" for leaf in leaves))
        self.places = {name: place for name in tensors if (place := self._find_tensor(name))}

    def _find_layers(self) -> str | None:
        """Return the list that is as long as transformers', and has most names in common with it."""
        first = [name for name in self.layout.parameters.values() if self.layout.layer_of(name) == 0]
        first_parts = {part for name in first for part in name.split(".")}

        mapped = [to[0] for name, to in self.tree.naming.mapped.items() if to and self.layout.layer_of(name) == 0]

        def likeness(layers: str) -> tuple[bool, bool, int]:
            inner = {part for name in self.tree.modules if is_within(name, f"{layers}.0") for part in name.split(".")}
            is_mapped_to = any(is_within(name, layers) for name in mapped)  # A tower may be as deep.
            return layers == self.layout.layers, is_mapped_to, len(first_parts & inner)

        lists = [name for name, module in self.tree.modules.items() if module.length == self.layout.depth]
        return max((name for name in lists if not re.search(r"\.\d", name)), key=likeness, default=None)

    def _layer_of(self, name: str) -> int | None:
        match = re.match(rf"{re.escape(self._layers)}\.(\d+)", name) if self._layers else None
        return int(match[1]) if match else None

    def within(self, module: str) -> dict[str, ModuleInfo]:
        return {name: info for name, info in self._by_layer[self._layer_of(module)].items() if is_within(name, module)}

    @cached_property
    def _by_layer(self) -> dict[int | None, dict[str, ModuleInfo]]:
        by_layer: dict[int | None, dict[str, ModuleInfo]] = {}
        for name, module in self.tree.modules.items():
            by_layer.setdefault(self._layer_of(name), {})[name] = module
        return by_layer

    def _moved(self, name: str) -> str:
        """Return a name within the layers or beside them, as it would be where the engine has its layers."""
        if self._layers is None:
            return name
        if self.layout.layer_of(name) is not None:
            return f"{self._layers}.{re.sub(r'^.*?[.](?=[0-9]+([.]|$))', '', name)}"
        parents = [layers.rpartition(".")[0] for layers in (self.layout.layers, self._layers)]
        return parents[1] + name.removeprefix(parents[0]) if is_within(name, parents[0]) else name

    def _guesses(self, tensor: str) -> Iterator[tuple[str, int | None]]:
        names = dict.fromkeys(map(self._moved, (self.layout.module_name(tensor), tensor)))
        for name, piece in filter(None, [self.tree.naming.mapped.get(tensor), *((name, None) for name in names)]):
            yield name, piece
            *parents, module, leaf = ["", *name.split(".")]
            for fused, parts in (*self.tree.naming.packed.items(), *_USUALLY_PACKED.items()):
                if module in parts and len(parts) > 1:
                    yield ".".join([*parents[1:], fused, leaf]), parts.index(module)

    def _find_tensor(self, tensor: str) -> Place | None:
        held, guesses = self._held.get(self.layout.layer_of(tensor), {}), list(self._guesses(tensor))
        matches = [(name, piece) for name, piece in guesses if name in held]
        if self.layout.is_in_tower(tensor):  # An engine leaves out the layers that the model does not read.
            held = {name: None for name in held if _numbers(name) == _numbers(tensor)}
        matches = matches or [(similar, piece) for name, piece in guesses if (similar := _by_ending(name, held))]
        endings = (new for old, new in self.tree.naming.renamed_endings.items() if tensor.endswith(old))
        matches = matches or [(similar, None) for ending in endings if (similar := _by_ending(ending, held))]
        if not matches:
            return None
        module, _, leaf = matches[0][0].rpartition(".")
        return Place(module, leaf, matches[0][1])

    def holders(self, name: str) -> set[str]:
        """Return the engine's modules that hold the tensors of this one."""
        parameters = self.layout.parameters
        return {place.module for tensor, place in self.places.items() if is_within(parameters[tensor], name)}

    def module(self, name: str) -> str | None:
        """Return the engine's module of that name, or else the largest that holds only this one's tensors."""
        if self._moved(name) in self.tree.modules:
            return self._moved(name)
        holders = self.holders(name)
        levels = zip(*(module.split(".") for module in holders), strict=False)
        parts = [level[0] for level in takewhile(lambda level: len({*level}) == 1, levels)]
        others = [place.module for place in self.places.values() if place.module not in holders]
        outer = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next((module for module in outer if not any(is_within(other, module) for other in others)), None)


def _numbers(name: str) -> list[str]:
    return re.findall(r"\.(\d+)\.", name)


def _by_ending(name: str, held: dict[str, None]) -> str | None:
    """Return the one tensor that has the same module name and leaf, with other names above them."""
    parts = name.split(".")
    for length in range(len(parts), min(1, len(parts) - 1), -1):
        ending = "." + ".".join(parts[-length:])
        if matches := [tensor for tensor in held if f".{tensor}".endswith(ending)]:
            return matches[0] if len(matches) == 1 else None
    return None
