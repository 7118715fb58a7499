"""An SGLang that someone else started and goes on using."""

from dataclasses import replace
from typing import Any

from ..messages import Generate, Request
from ..model import Attached
from ..probes.messages import ProbeWeights
from ..wire import Call
from .model import SglangModel, adapter_number


class AttachedModel(Attached, SglangModel):
    def __init__(self, engine: Any, lora_name: str | None) -> None:
        super().__init__()
        self._engine, self._lora_name = engine, lora_name or ""

    def answer(self, call: Call[Any]) -> Any:
        if isinstance(call, ProbeWeights) and call.adapter is not None:  # Generating has put the adapter in place.
            return self.on_ranks(replace(call, adapter=adapter_number(self._engine.tokenizer_manager, self._lora_name)))
        return super().answer(call)

    def _adapter_name(self, adapter: int) -> str:
        return self._lora_name

    def _plan_traffic(self, named: dict[str, Request], call: Generate) -> None:
        """Its owner's scheduler and random state are left as they are."""
