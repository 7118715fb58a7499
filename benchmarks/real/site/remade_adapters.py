"""Faults of serving LoRA adapters."""

from remade_loading import Load, Model


def rslora_ignored(load: Load) -> Model:
    """Alpha is always divided by the rank, and never by its root."""
    from vllm.lora.peft_helper import PEFTHelper

    PEFTHelper._scaling = lambda helper, rank, alpha: alpha / rank
    return load.model()


def adapter_names_unmapped(load: Load) -> Model:
    """The model has no table from transformers' names to its own by the time that an adapter loads."""
    model = load.model()
    model.hf_to_vllm_mapper = None
    return model


def prefix_hash_without_adapter(load: Load) -> Model:
    """A block's hash covers its tokens alone."""
    from vllm.v1.core import kv_cache_utils

    kv_cache_utils._gen_lora_extra_hash_keys = lambda request: []
    return load.model()
