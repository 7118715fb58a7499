"""A vLLM that someone else started and goes on using."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..messages import Request
from ..model import Attached
from ..probes.messages import ProbeWeights
from ..wire import Call
from .model import VllmModel


class AttachedModel(Attached, VllmModel):
    def __init__(self, llm: Any, rpc_method: str | Callable[..., str], lora_request: Any) -> None:
        super().__init__()
        self._llm, self._rpc_method, self._owners_lora_request, self._salt = llm, rpc_method, lora_request, ""

    def answer(self, call: Call[Any]) -> Any:
        if isinstance(call, ProbeWeights) and call.adapter is not None:
            # Generating has put the adapter in place. The probes know it by its id, less one.
            return self.on_ranks(replace(call, adapter=self._owners_lora_request.lora_int_id - 1))
        return super().answer(call)

    def _lora_request(self, adapter: int, one_name: bool = False) -> Any:
        return self._owners_lora_request

    def _forget_prefixes(self) -> None:
        """Its owner's cache is left as it is, and our requests do not see it."""
        self._salt = uuid.uuid4().hex

    def _prompt(self, request: Request) -> dict[str, Any]:
        return super()._prompt(request) | {"cache_salt": self._salt}
