"""One transformers model, in FP32 or the same dtype, whose layers hold weights only while they are in use."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.layout import is_within
from llm_parity.checkpoints.schemes.scheme import BNB_4BIT, BNB_INT8, Activations, Scheme
from llm_parity.checkpoints.skeleton import auto_class, load_config
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.reference.images import ReferenceProcessor, processor_for
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.loading import attach_adapter, grown
from llm_parity.reference.models.paging import page_out_if_large
from llm_parity.reference.models.parameters import ParameterReader, wrong_shape
from llm_parity.reference.models.quantised_experts import run_rounding_inputs
from llm_parity.reference.spec import ReferenceSpec


@dataclass(frozen=True)
class Slot:
    """A parameter, or a buffer that the files hold."""

    name: str
    module: nn.Module
    attribute: str
    shape: torch.Size
    dtype: torch.dtype

    def put(self, values: torch.Tensor) -> None:
        if self.attribute in self.module._buffers:
            self.module._buffers[self.attribute] = values
        else:
            self.module._parameters[self.attribute] = nn.Parameter(values, requires_grad=False)

    @property
    def values(self) -> torch.Tensor:
        return getattr(self.module, self.attribute).data


class LayerwiseModel:
    def __init__(self, spec: ReferenceSpec, adapter: Checkpoint | None, same_dtype: bool) -> None:
        layout = spec.layout
        assert layout is not None
        self.layout, self._spec, self.is_same_dtype = layout, spec, same_dtype
        self.device = torch.device(spec.device)
        self.engine_dtype = getattr(torch, spec.dtype)
        self.dtype = self.engine_dtype if same_dtype else arithmetic.fp32_dtype(self.engine_dtype)
        self.model = self._build(adapter)
        self.config = self.model.config.get_text_config()
        self.reader = ParameterReader(self.model, layout, spec.weights)
        self.slots = self._find_slots()
        self.streamed: dict[int, list[Slot]] = {index: [] for index in range(layout.depth)}
        self._quantised = {name: kind for name in self.slots if (kind := self.quantisation(name))}
        self._unloaded_tower: list[Slot] = []
        self.image_features: dict[tuple[str, ...], Any] = {}
        """What the tower gave for some images. Replay puts the engine's here."""
        self.has_causal_images = False
        """For a suspect: an image's tokens see no later ones, whatever the model's mask says."""
        self._fill_residents(adapter)
        self._imitated = self._projections() if same_dtype else {}
        self.skipped_keys = attach_adapter(self.model, adapter)[1] if adapter else []
        self.caches, self.has_merged_weights = spec.caches, spec.is_merged
        self.rounding: dict[str, tuple[nn.Module, Scheme]] = {}
        """The projections whose kernels round their input."""
        for module, path in self._projections().items():
            name = path.removesuffix(".base_layer")
            scheme = self._quantised.get(f"{name}.weight")
            if scheme and scheme.activations:
                self.rounding[name] = module, scheme
            if same_dtype:
                arithmetic.imitate(module, self.dtype, scheme)
            elif self.dtype == torch.float32:
                arithmetic.speed_up(module)
        for name in layout.attention_blocks if self.dtype == torch.float64 else ():
            arithmetic.keep_scores_in_float64(self.module(name))
        self.rounding_experts = self._rounding_experts()
        for name, schemes in self.rounding_experts.items() if same_dtype else ():
            experts = self.module(name)
            experts.forward = partial(run_rounding_inputs, experts, schemes, experts.forward)

    def _rounding_experts(self) -> dict[str, dict[str, Activations]]:
        """Return, for each module of experts whose kernel rounds its input, how it does so for each parameter."""
        banks: dict[str, dict[str, Activations]] = {mixture.experts: {} for mixture in self.layout.mixtures.values()}
        for name, scheme in self._quantised.items():
            module, _, leaf = name.rpartition(".")
            if module in banks and scheme.grid and scheme.activations:
                banks[module][leaf] = scheme.activations
        return {module: schemes for module, schemes in banks.items() if schemes}

    def _build(self, adapter: Checkpoint | None) -> Any:
        spec = self._spec
        config = load_config(spec.model, spec.trust_remote_code)
        text = config.get_text_config()
        grown_to = adapter_keys.vocabulary_size(adapter, spec.model) if adapter else spec.vocab_size
        text.vocab_size = max(text.vocab_size, grown_to or 0)
        return self.skeleton(config)

    def skeleton(self, config: Any) -> Any:
        """Return a model for this config, with its buffers and without weights."""
        spec, text = self._spec, config.get_text_config()
        # Left to itself, transformers takes SDPA where the model allows it. That would ignore a soft-cap.
        is_eager = getattr(text, "attn_logit_softcapping", None) or (spec.eager_attention and self.is_same_dtype)
        options = {"attn_implementation": "eager"} if is_eager else {}
        options |= {"experts_implementation": "eager"}
        with init_empty_weights(include_buffers=False):
            model = auto_class(config, spec.model.task).from_config(
                config, dtype=self.dtype, trust_remote_code=spec.trust_remote_code, **options
            )
        for module in model.modules():
            module._buffers.update({k: v.to(self.device) for k, v in module._buffers.items() if v is not None})
        return model.eval()

    def _find_slots(self) -> dict[str, Slot]:
        in_float32 = [pattern.replace("*", ".*") for pattern in self.model._get_dtype_plan(self.dtype)]
        slots = {}
        for name, values in self.model.state_dict().items():
            path, _, attribute = name.rpartition(".")
            dtype = self.dtype if values.is_floating_point() else values.dtype
            if values.dtype == torch.float32 or any(re.search(pattern, name) for pattern in in_float32):
                dtype = torch.promote_types(dtype, torch.float32)
            slots[name] = Slot(name, self.module(path), attribute, values.shape, dtype)
        return slots

    def _projections(self) -> dict[nn.Module, str]:
        """Return the linear modules. Routers are left as they are, so that what they compute can be followed."""
        routers = {index: mixture.router for index, mixture in self.layout.mixtures.items()}
        return {
            module: path
            for path, module in self.model.named_modules()
            if arithmetic.is_projection(module) and not is_within(path, routers.get(self.layout.layer_of(path), ""))  # type: ignore[arg-type]
        }

    def quantisation(self, parameter: str) -> Scheme | None:
        source = self.reader.tied_to(parameter) or parameter
        return self._spec.engine_weights.quantisation(self.reader.tensor_of(source))

    def _fill_residents(self, adapter: Checkpoint | None) -> None:
        """Load what stays in memory.

        Vectors, embeddings and the head stay in memory, and so do matrices that loading the adapter rewrites.
        """
        rewritten = {key.tensor for key in adapter_keys.keys_of(adapter) if not key.is_lora} if adapter else set()
        keep_all = adapter is not None and adapter_keys.changes_base_on_load(adapter)
        for slot in sorted(self.slots.values(), key=lambda slot: self.reader.tied_to(slot.name) is not None):
            layer = self.layout.layer_of(slot.name)
            is_rewritten = keep_all or bool({slot.name, self.reader.tensor_of(slot.name)} & rewritten)
            if layer is not None and len(slot.shape) > 1 and not is_rewritten:
                self.streamed[layer].append(slot)
                self.empty(slot)
            elif self.layout.is_in_tower(slot.name) and not is_rewritten:
                self._unloaded_tower.append(slot)
                self.empty(slot)
            elif source := self._same_as(slot):
                slot.module._parameters[slot.attribute] = getattr(source.module, source.attribute)
            else:
                slot.put(self.values_of(slot).to(self.device, slot.dtype, copy=True))
                # A head that is tied to an embedding reads every row of it.
                if isinstance(slot.module, nn.Embedding) and slot.name not in map(self.reader.tied_to, self.slots):
                    page_out_if_large(slot.module)

    def load_towers(self) -> None:
        while self._unloaded_tower:
            slot = self._unloaded_tower.pop()
            slot.put(self.values_of(slot).to(self.device, slot.dtype, copy=True))

    @property
    def processor(self) -> ReferenceProcessor:
        return processor_for(self._spec.model, self._spec.trust_remote_code)

    def _same_as(self, slot: Slot) -> Slot | None:
        """Return the slot that this one is tied to, unless the files give it values of its own."""
        source = self.slots.get(self.reader.tied_to(slot.name) or "")
        if source is None or self.is_streamed(source) or slot.attribute in slot.module._buffers:
            return None
        values_read = self.reader.read_tensor(self.reader.tensor_of(slot.name))
        shared = None if values_read is None else self.reader.read(source.name)
        return source if values_read is None or (shared is not None and values_read.equal(shared)) else None

    def widens(self, slot: Slot) -> bool:
        """Return whether this is the weight of a same-dtype projection that multiplies in float32."""
        is_native = arithmetic.multiplies_natively(self.device, self.dtype, self._quantised.get(slot.name))
        return slot.module in self._imitated and not is_native

    def is_unloaded(self, slot: Slot) -> bool:
        return slot in self._unloaded_tower

    def is_streamed(self, slot: Slot) -> bool:
        return slot in self.streamed.get(self.layout.layer_of(slot.name) or 0, [])

    def read(self, slot: Slot) -> torch.Tensor:
        """Return the file's values for a parameter. A missing tensor, which inspecting reports, reads as zeros."""
        values = self.reader.read(slot.name)
        if values is None:
            return torch.zeros(slot.shape)
        if values.ndim == 2 and self.layout.layer_of(slot.name) is None and len(values) < slot.shape[0]:
            values = grown(values, slot.shape[0])
        if values.shape != slot.shape:
            raise wrong_shape(self.reader.tensor_of(slot.name), values, slot.shape)
        return values

    def values_of(self, slot: Slot, stored: torch.Tensor | None = None) -> torch.Tensor:
        """Return the file's values, or in the same dtype the engine's. `stored` comes back where that loses nothing."""
        kind, files, tensor = self.quantisation(slot.name), self._spec.weights, self.reader.tensor_of(slot.name)
        packed = self.is_same_dtype and files.quantisation(tensor) == kind == BNB_4BIT
        is_as_stored = tensor not in self.layout.transposed and not self.reader.is_converted(slot.name)
        if packed and isinstance(files, FileWeights) and is_as_stored:
            stored = files.get(tensor, scalars=self.dtype)
        return self.as_held(self.read(slot) if stored is None else stored, slot)

    def as_held(self, values: torch.Tensor, slot: Slot) -> torch.Tensor:
        kind = self.quantisation(slot.name)
        if not self.is_same_dtype or kind == BNB_INT8 or not slot.dtype.is_floating_point:
            return values
        if self._spec.stored_dtype and not kind:
            values = values.to(getattr(torch, self._spec.stored_dtype))
        return values.to(arithmetic.compute_dtype(slot.dtype, kind))

    def empty(self, slot: Slot) -> None:
        # One element with no strides: PEFT sees the right shape, dtype and device, and it takes no memory.
        slot.put(torch.zeros((), dtype=slot.dtype, device=self.device).expand(slot.shape))

    def module(self, name: str) -> Any:
        return self.model.get_submodule(name)

    def unit(self, prefix: str) -> float:
        """Return the rounding unit of the coarsest arithmetic in a module."""
        kinds = {kind for name, kind in self._quantised.items() if name.startswith(f"{prefix}.")} | {None}
        return max(arithmetic.rounding_unit(arithmetic.compute_dtype(self.dtype, kind)) for kind in kinds)
