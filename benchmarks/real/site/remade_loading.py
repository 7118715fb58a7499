"""What a fault gets: the load that is about to happen, and ways to step into it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Model = Any


@dataclass(frozen=True)
class Load:
    model_config: Any
    model: Callable[[], Model]
    """Builds the model and loads its weights."""

    @property
    def config(self) -> Any:
        """The config of the language model, as transformers reads it."""
        return self.model_config.hf_text_config

    def model_with_weights(self, change: Callable[[Model], None]) -> Model:
        """Loads the model, and changes its weights before the kernels pack them."""
        from vllm.model_executor.model_loader import base_loader

        pack = base_loader.process_weights_after_loading

        def change_and_pack(model: Model, *args: Any) -> None:
            change(model)
            pack(model, *args)

        base_loader.process_weights_after_loading = change_and_pack
        return self.model()


def force_arguments(owner: Any, name: str, **forced: Any) -> None:
    """From now on, the function gets these keyword arguments, whatever its caller says."""
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: function(*args, **options | forced))
