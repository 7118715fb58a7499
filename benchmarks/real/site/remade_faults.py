"""A vLLM plugin that undoes one fix as the model loads. `additional_config["remade"]` names the fault.

Each fault is the function of that name in one of TOPICS. Its patches last as long as the process.
"""

from importlib import import_module
from typing import Any

from remade_loading import Load

TOPICS = ("attention", "rope", "scales", "experts", "state", "weights", "adapters", "sampler", "text")


def register() -> None:
    """Wraps the loader. vLLM may call this more than once."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if getattr(BaseModelLoader, "remade", False):
        return
    BaseModelLoader.remade = True
    load_model = BaseModelLoader.load_model

    def load_with_fault(loader: Any, vllm_config: Any, *args: Any, **options: Any) -> Any:
        load = Load(vllm_config.model_config, lambda: load_model(loader, vllm_config, *args, **options))
        name = vllm_config.additional_config.get("remade")
        return _named(name)(load) if name else load.model()

    BaseModelLoader.load_model = load_with_fault


def _named(name: str) -> Any:
    """The function that re-makes a fault."""
    for topic in TOPICS:
        if remake := getattr(import_module(f"remade_{topic}"), name.replace("-", "_"), None):
            return remake
    raise ValueError(f"No re-made fault is named {name}. See benchmarks/real/listing.py.")
