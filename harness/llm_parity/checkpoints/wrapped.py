"""Checkpoints that were saved from a model with something still wrapped around it."""

import re
from dataclasses import replace

from llm_parity.checkpoints.checkpoint import Checkpoint

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module|module)\.")
_OF_PEFT = re.compile(r"\.(base_layer|modules_to_save\.\w+)(?=\.)")
_OF_THE_ADAPTER = re.compile(r"(.+)\.(lora_\w+)\.(\w+)(\.weight|\.bias)?")


def without_wrappers(key: str) -> str:
    """Return the key without the names that torch.compile, DDP, FSDP and activation checkpointing put into it."""
    return _WRAPPER.sub("", key)


def adapter_tensors(model: Checkpoint) -> dict[str, re.Match[str]]:
    """Return each LoRA key in a PEFT model's whole state, as its module, its part, its adapter and its leaf."""
    return {key: match for key in model.stored if (match := _OF_THE_ADAPTER.fullmatch(without_wrappers(key)))}


def as_meant(model: Checkpoint) -> tuple[Checkpoint, str] | None:
    """Return a view with the keys that were meant, and the prefix that was taken off.

    None unless that makes it whole.
    """
    missing, of_adapter = [name for name in model.expected if name not in model.tensors], adapter_tensors(model)
    if not missing:
        return None
    kept = {key: info for key, info in model.stored.items() if key not in of_adapter and ".original_module." not in key}
    plain = {_OF_PEFT.sub("", without_wrappers(key)): info for key, info in kept.items()}
    prefixes = {key.removesuffix(missing[0]) for key in plain if key.endswith(f".{missing[0]}")}
    for prefix in ("", *sorted(prefixes, key=len)):
        meant = replace(model, renamed={key.removeprefix(prefix): info for key, info in plain.items()})
        if len(plain) == len(kept) and meant.expected.keys() <= meant.tensors.keys():
            return meant, prefix
    return None


def rank_of(model: Checkpoint) -> int:
    """Return the commonest rank among the LoRA tensors of a whole state."""
    downs = [key for key, match in adapter_tensors(model).items() if match[2].endswith("_A")]
    ranks = [model.stored[key].shape[0] for key in downs if model.stored[key].shape]
    return max(ranks, key=ranks.count, default=1)
