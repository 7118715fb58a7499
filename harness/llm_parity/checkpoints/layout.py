"""How a model is laid out: its layers and blocks, by their names in transformers, and the tensors that they need."""

import re
from collections.abc import Iterable
from typing import Any

from llm_parity.records.base import Record
from llm_parity.records.measurements import Kind

Shapes = dict[str, tuple[int, ...]]


class Mixture(Record):
    """One layer's mixture of experts."""

    router: str
    scores: str
    """The matrix that gives the router's logits."""
    experts: str
    count: int
    takes_choice: bool
    """The experts can be called alone, with rows, each row's experts, and their weights."""

    @property
    def moe_block(self) -> str:
        """The module that calls the router and then the experts."""
        return self.router.rpartition(".")[0]


class Layout(Record):
    model_class: str
    decoder: str
    """The model that holds the layers. The head reads its last hidden state."""
    layers: str
    depth: int
    width: int
    context: int
    rope: dict[str, Any]
    embedding: str
    final_norm: str | None
    head: str
    """Empty for a model that does not generate."""
    towers: tuple[str, ...]
    """What a multimodal model has for other input than text."""
    stages: dict[str, Kind]
    """The modules of those towers that are replayed one by one. For a model without a head, all of its own."""
    blocks: dict[str, Kind]
    """The modules that the layers are made of."""
    blocks_with_qkv_taps: frozenset[str]
    """Attention blocks that call their kernel through transformers' interface, where its operands can be seen."""
    mixtures: dict[int, Mixture]
    last_projections: frozenset[str]
    """Those that give a block's output. Ranks split them by input, and all others by output."""

    expected: Shapes
    """The tensors that the files must have, as `save_pretrained` names them."""
    aliases: dict[str, str]
    """For keys in the files that transformers takes for one of those."""
    parameters: dict[str, str]
    """For each tensor that the files must or may have, the parameter that it goes into."""
    converted: frozenset[str]
    """Tensors that transformers joins, splits or reorders as it loads them."""
    projections: frozenset[str]
    """The matrices of the layers' linear modules and experts, but for routers."""
    transposed: frozenset[str]
    """Those of them that are stored input first."""
    ignored: tuple[str, ...]
    """Patterns for keys that the model has no use for, and that are no fault."""

    def tensor_of(self, parameter: str) -> str:
        return next((name for name, target in self.parameters.items() if target == parameter), parameter)

    def module_name(self, tensor: str) -> str:
        """Return what transformers calls the tensor once it is loaded."""
        return tensor if tensor in self.converted else self.parameters.get(tensor, tensor)

    @property
    def embedding_tensor(self) -> str:
        return self.tensor_of(f"{self.embedding}.weight")

    @property
    def head_tensor(self) -> str:
        return self.tensor_of(f"{self.head}.weight")

    @property
    def is_tied(self) -> bool:
        return self.head_tensor not in self.expected

    @property
    def main_blocks(self) -> list[str]:
        """Those that add to the stream. A router that stands beside its experts is judged by its logits."""
        routers = {mixture.router for mixture in self.mixtures.values()}
        return [
            name for name, kind in self.blocks.items() if kind not in ("norm", "projection") and name not in routers
        ]

    @property
    def attention_blocks(self) -> list[str]:
        return [name for name, kind in self.blocks.items() if kind == "attention"]

    @property
    def text_tensors(self) -> list[str]:
        return [name for name in self.expected if not self.is_in_tower(name)]

    def is_in_tower(self, name: str) -> bool:
        return any(is_within(self.parameters.get(name, name), tower) for tower in self.towers)

    def layer(self, index: int) -> str:
        return f"{self.layers}.{index}"

    def layer_of(self, name: str) -> int | None:
        """Return the layer of a module, a parameter or a tensor."""
        match = re.match(rf"{re.escape(self.layers)}\.(\d+)", self.parameters.get(name, name))
        return int(match[1]) if match else None

    def block_of(self, name: str) -> str:
        """Return the block that a tensor or an inner module belongs to."""
        inner, layer = self.parameters.get(name, name), self.layer_of(name)
        if stage := next((stage for stage in self.stages if is_within(inner, stage)), None):
            return stage
        if layer is None:
            return re.sub(r"\.(weight|bias)$", "", inner)
        while inner not in self.blocks and inner != self.layer(layer):
            inner = inner.rpartition(".")[0]
        return inner

    def in_order(self, blocks: Iterable[str], order: list[str]) -> list[str]:
        """Sort blocks as the data passes them. `order` has the blocks as they ran, where that is known."""
        order = order or list(self.blocks)

        def place(block: str) -> tuple[int, int]:
            layer = self.layer_of(block)
            if layer is None and block in (self.final_norm, self.head):
                return self.depth, block == self.head
            if layer is None:
                return (-2, order.index(block)) if self.is_in_tower(block) and block in order else (-1, 0)
            # A layer's own name stands for its residual sums, and comes last.
            return layer, order.index(block) if block in self.blocks and block in order else len(order)

        return sorted(blocks, key=place)


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def in_any_layer(name: str) -> str:
    """Return a name that is equal for the same module or tensor of two layers."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name, count=1)
