"""What the reference is asked to be."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.kernel_weights import Caches
from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.weights import Weights


def streamed_layout(model: Checkpoint) -> Layout | None:
    """Return None where it must be run whole: transformers has to unpack its weights, or its head is not apart."""
    layout = None if model.unknown_quantisation else model.layout
    return layout if layout and (layout.decoder or not layout.head) else None


def are_plain_lora(adapters: Iterable[Checkpoint | None]) -> bool:
    configs = [adapter.config for adapter in adapters if adapter]
    return all(config["peft_type"] == "LORA" and not config.get("layer_replication") for config in configs)


@dataclass(frozen=True)
class ReferenceSpec:
    model: Checkpoint
    """Its config gives the architecture."""
    weights: Weights
    """The FP32 reference's values."""
    engine_weights: Weights
    """What the engine computes with. The same-dtype reference follows how each tensor is quantised there."""
    dtype: str
    key: str
    """Equal for two that compute the same."""
    stored_dtype: str | None = None
    """Where the engine got a converted copy: the dtype that the copy was rounded to."""
    vocab_size: int | None = None
    trust_remote_code: bool = False
    device: str = "cpu"
    caches: Caches = field(default_factory=dict)
    is_merged: bool = False
    """`weights` are a base with an adapter merged in."""
    eager_attention: bool = False
    """The engine runs it in 16 bits, so the same-dtype reference does."""

    @property
    def layout(self) -> Layout | None:
        return streamed_layout(self.model)

    @property
    def folder(self) -> Path:
        return self.model.folder
