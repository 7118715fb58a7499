"""A base and an adapter as one set of weights. PEFT does the merging, a tensor at a time."""

from dataclasses import replace
from functools import cached_property

import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.skeleton import quietly
from llm_parity.checkpoints.weights import Weights
from llm_parity.errors import SetupError
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.spec import ReferenceSpec


class MergedWeights:
    def __init__(self, base: ReferenceSpec, adapter: Checkpoint) -> None:
        self._base, self._adapter = replace(base, dtype="bfloat16", device="cpu"), adapter

    @property
    def unmerged(self) -> Weights:
        return self._base.weights

    @cached_property
    def _side(self) -> LayerwiseModel:
        if self._adapter.config["peft_type"] != "LORA" or self._adapter.config.get("target_parameters"):
            raise SetupError(f"{self._adapter.source} is not LoRA on linear layers or embeddings, so it is not merged.")
        return LayerwiseModel(self._base, self._adapter, same_dtype=False)

    def quantisation(self, name: str) -> None:
        return None

    def get(self, name: str) -> torch.Tensor | None:
        with quietly():
            side = self._side
            slot = side.slots.get(side.layout.parameters.get(name, name))
            if slot is None or name in side.layout.converted:
                return self._base.weights.get(name)
            module = side.model.get_submodule(slot.name.rpartition(".")[0])
            if hasattr(module, "modules_to_save") and module.modules_to_save:
                return getattr(module.modules_to_save["default"], slot.attribute).data
            module = getattr(module, "token_adapter", module)
            before = dict(slot.module._parameters)
            streamed = side.is_streamed(slot) or side.layout.is_in_tower(slot.name)
            if not hasattr(module, "merge"):
                return side.read(slot) if streamed else before[slot.attribute].data
            # Merging writes in place, and a tied weight is shared, so it gets copies.
            for attribute in (attribute for attribute, values in before.items() if values is not None):
                other_slot = side.slots[f"{slot.name.rpartition('.')[0]}.{attribute}"]
                values = side.read(other_slot) if streamed and other_slot is slot else before[attribute].data
                other_slot.put(values.to(side.dtype, copy=True))
            try:
                module.merge()
                return getattr(slot.module, slot.attribute).data
            finally:
                module.merged_adapters.clear()
                slot.module._parameters.update(before)
