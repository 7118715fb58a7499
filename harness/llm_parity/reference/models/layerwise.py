"""One transformers model, truth or twin, whose layers hold weights only while they are in use."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.errors import SetupError
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.loading import attach_adapter, grown, load_config
from llm_parity.reference.spec import ReferenceSpec


@dataclass(frozen=True)
class Slot:
    name: str
    module: nn.Module
    attribute: str
    shape: torch.Size

    def put(self, values: torch.Tensor) -> None:
        self.module._parameters[self.attribute] = nn.Parameter(values, requires_grad=False)


class LayerwiseModel:
    def __init__(self, spec: ReferenceSpec, adapter: Checkpoint | None, twin: bool) -> None:
        family = spec.family
        assert family is not None
        self.family, self._spec, self.is_twin = family, spec, twin
        self.device = torch.device(spec.device)
        engine_dtype = getattr(torch, spec.dtype)
        self.dtype = engine_dtype if twin else arithmetic.truth_dtype(engine_dtype)
        self.config = config = load_config(spec.model, trust_remote_code=False)
        grown_to = adapter_keys.vocabulary_size(adapter, spec.model) if adapter else spec.vocab_size
        config.vocab_size = max(config.vocab_size, grown_to or 0)
        options = {"attn_implementation": "eager" if family.eager_attention else "sdpa"}
        options |= {"experts_implementation": "eager"} if family.router else {}
        with init_empty_weights(include_buffers=False):
            self.model = AutoModelForCausalLM.from_config(config, dtype=self.dtype, **options).eval()
        for module in self.model.modules():
            module._buffers.update({k: v.to(self.device) for k, v in module._buffers.items() if v is not None})
        self.slots = {
            f"{path}.{attribute}": Slot(f"{path}.{attribute}", module, attribute, values.shape)
            for path, module in self.model.named_modules()
            for attribute, values in module.named_parameters(recurse=False)
        }
        self.streamed: dict[int, list[Slot]] = {index: [] for index in range(config.num_hidden_layers)}
        self._quantised = {name: kind for name in self.slots if (kind := self.quantisation(name))}
        self._fill_residents(adapter)
        self.skipped_keys = attach_adapter(self.model, adapter)[1] if adapter else []
        if twin:
            for path, module in self.model.named_modules():
                if arithmetic.is_projection(module):
                    arithmetic.imitate(
                        module, self.dtype, self.quantisation(path.removesuffix(".base_layer") + ".weight")
                    )

    def quantisation(self, name: str) -> str | None:
        if name == f"{self.family.head}.weight" and self.family.is_tied(self._spec.model.config):
            return self._spec.engine_weights.quantisation(f"{self.family.embedding}.weight")
        return self._spec.engine_weights.quantisation(self.family.file_name(name))

    def _fill_residents(self, adapter: Checkpoint | None) -> None:
        """Vectors, embeddings and the head stay in memory, and so do matrices that loading the adapter rewrites."""
        rewritten = {key.tensor for key in adapter_keys.keys_of(adapter) if not key.is_lora} if adapter else set()
        keep_all = adapter is not None and adapter_keys.changes_base_on_load(adapter)
        head, embedding = self.slots[f"{self.family.head}.weight"], self.slots[f"{self.family.embedding}.weight"]
        for slot in self.slots.values():
            layer = self.family.layer_of(slot.name)
            if layer is not None and len(slot.shape) > 1 and slot.name not in rewritten and not keep_all:
                self.streamed[layer].append(slot)
                self.empty(slot)
            elif slot is not head:
                slot.put(self.values_of(slot).to(self.device, self.dtype, copy=True))
        own = self._spec.weights.get(head.name)
        tied = self.family.is_tied(self._spec.model.config)
        if tied and (own is None or own.equal(self._spec.weights.get(embedding.name))):
            head.module._parameters["weight"] = embedding.module.weight
        else:
            head.put(self.values_of(head).to(self.device, self.dtype, copy=True))

    def read(self, slot: Slot) -> torch.Tensor:
        """The file's values for a parameter. A missing tensor, which inspecting reports, reads as zeros."""
        weights, name = self._spec.weights, self.family.file_name(slot.name)
        if ".experts." in name:
            return self._read_experts(slot, name)
        values = weights.get(name)
        if values is None:
            return torch.zeros(slot.shape)
        if isinstance(slot.module, Conv1D) and weights.quantisation(name):
            values = values.T
        if values.ndim == 2 and self.family.layer_of(name) is None and len(values) < slot.shape[0]:
            values = grown(values, slot.shape[0])
        if values.shape != slot.shape:
            raise SetupError(f"{name} has shape {list(values.shape)}, and the model needs {list(slot.shape)}.")
        return values

    def _read_experts(self, slot: Slot, name: str) -> torch.Tensor:
        """Files keep a tensor for each expert, and transformers keeps one for all."""
        parts = ("w1", "w3") if slot.attribute == "gate_up_proj" else ("w2",)
        stacked = torch.zeros(slot.shape)
        for expert, target in enumerate(stacked):
            for part, rows in zip(parts, target.chunk(len(parts)), strict=True):
                values = self._spec.weights.get(f"{name.rpartition('.')[0]}.{expert}.{part}.weight")
                if values is not None:
                    rows.copy_(values)
        return stacked

    def values_of(self, slot: Slot, stored: torch.Tensor | None = None) -> torch.Tensor:
        """The file's values; for the twin, as the engine holds them. `stored` comes back where that loses nothing."""
        kind, files = self.quantisation(slot.name), self._spec.weights
        packed = self.is_twin and files.quantisation(slot.name) == kind == "bnb-4bit"
        if packed and isinstance(files, FileWeights) and not self.family.transposed:
            stored = files.get(slot.name, scalars=self.dtype)
        values = self.read(slot) if stored is None else stored
        if not self.is_twin or kind == "bnb-int8":
            return values
        if self._spec.stored_dtype and not kind:
            values = values.to(getattr(torch, self._spec.stored_dtype))
        return values.to(arithmetic.compute_dtype(self.dtype, kind))

    def empty(self, slot: Slot) -> None:
        # One element with no strides: PEFT sees the right shape, dtype and device, and it takes no memory.
        slot.put(torch.zeros(1, dtype=self.dtype, device=self.device).expand(slot.shape))

    def module(self, name: str) -> Callable[..., torch.Tensor]:
        return self.model.get_submodule(name)

    def unit(self, prefix: str) -> float:
        """The rounding unit of the coarsest arithmetic in a module."""
        kinds = {kind for name, kind in self._quantised.items() if name.startswith(f"{prefix}.")} | {None}
        return max(arithmetic.rounding_unit(arithmetic.compute_dtype(self.dtype, kind)) for kind in kinds)

    def head(self, normed: torch.Tensor) -> torch.Tensor:
        logits = self.module(self.family.head)(normed.to(self.device, self.dtype))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits
