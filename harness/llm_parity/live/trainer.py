"""The trainer's model as a checkpoint. Its tensors are only read: it is never run, hooked or switched to a mode."""

import copy
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint, in_folder
from llm_parity.checkpoints.tensor_files import TensorInfo
from llm_parity.checkpoints.wrapped import without_wrappers
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.errors import InputError

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_OF_PEFT = re.compile(r"\b(base_layer|original_module|token_adapter)\.")


@dataclass(frozen=True, eq=False)
class InMemory(Checkpoint):
    """Only its config lies in the folder."""

    values: dict[str, torch.Tensor] = field(default_factory=dict)

    def read(self, name: str) -> torch.Tensor:
        return self.values[self.tensors[name].key].to("cpu", copy=True)

    @property
    def weight_bytes(self) -> int:
        return sum(values.nbytes for values in self.values.values())

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {}


def unwrapped(model: Any) -> Any:
    """Return the model without what DDP, DeepSpeed, FSDP and torch.compile put around it."""
    from peft import PeftModel

    inner = model
    while isinstance(inner, torch.nn.Module) and not isinstance(inner, (PreTrainedModel, PeftModel)):
        inner = getattr(inner, "_orig_mod", None) or getattr(inner, "module", None)
    if not isinstance(inner, (PreTrainedModel, PeftModel)):
        raise InputError(f"model must be a transformers or PEFT model, and is a {type(model).__name__}.")
    _require_whole(inner)
    return inner


def _require_whole(model: Any) -> None:
    for name, values in model.named_parameters():
        if type(values.data).__name__ == "DTensor" or type(values).__name__ == "DTensor":
            how = "is a DTensor, as under FSDP2 or tensor parallelism. Load each one's full_tensor() into a plain copy"
        elif hasattr(values, "ds_id") and not values.numel():
            how = "is partitioned by ZeRO-3. Call check_live within deepspeed.zero.GatheredParameters"
        elif (
            "_flat_param" in name
            or not values.numel()
            or (getattr(values, "_fsdp_flattened", False) and _is_cut(model, name))
        ):
            how = "is sharded by FSDP. Call check_live within FullyShardedDataParallel.summon_full_params"
        elif values.is_meta:
            how = "is not in memory: it was offloaded, or never loaded. Load the whole model"
        else:
            continue
        raise InputError(f"The model cannot be read here, since {name} {how}.")


def _is_cut(model: Any, name: str) -> bool:
    """Return whether FSDP has left this rank a flat slice of the matrix."""
    module = model.get_submodule(name.rpartition(".")[0])
    return isinstance(module, (torch.nn.Linear, torch.nn.Embedding)) and module.weight.ndim == 1


def checkpoint_of(model: Any, folder: Path) -> InMemory:
    base = model if isinstance(model, PreTrainedModel) else model.get_base_model()
    tensors = {
        _OF_PEFT.sub("", without_wrappers(key)): values
        for key, values in base.state_dict().items()
        if not _OF_AN_ADAPTER.search(key)
    }
    for tied, source in base.all_tied_weights_keys.items():
        if tied in tensors and source in tensors and tensors[tied].data_ptr() == tensors[source].data_ptr():
            del tensors[tied]
    tensors = revert_weight_conversion(base, tensors)
    config = copy.deepcopy(base.config)
    config.architectures = config.architectures or [type(base).__name__]
    config.to_json_file(folder / CONFIG)
    infos = {
        key: TensorInfo("", key, str(values.dtype).removeprefix("torch."), tuple(values.shape))
        for key, values in tensors.items()
    }
    name = base.config.name_or_path or type(base).__name__
    return InMemory(name, folder, (CONFIG,), renamed=infos, values=tensors)


def adapter_of(model: Any, folder: Path) -> Checkpoint | None:
    """Return a copy of the adapter that acts on top of the base's tensors.

    None where there is none, or it is merged in.
    """
    from peft import get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if not getattr(model, "peft_config", None) or (
        layers and all(layer.merged or layer.disable_adapters for layer in layers)
    ):
        return None
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    config = model.peft_config[names[0]].to_dict()
    if len(names) > 1 or config["peft_type"] != "LORA" or any(layer.merged for layer in layers):
        raise InputError("check_live reads one LoRA adapter at a time, wholly merged or not at all. Use set_adapter.")
    tensors = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
    prefix = "base_model.model." if isinstance(model, PreTrainedModel) else ""
    folder.mkdir()
    write_tensors(
        folder, ((prefix + key, values.cpu()) for key, values in tensors.items()), "adapter_model.safetensors"
    )
    write_json(folder / ADAPTER_CONFIG, json.loads(json.dumps(config, default=sorted)))
    return in_folder(folder)
