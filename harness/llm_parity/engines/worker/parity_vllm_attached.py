"""A vLLM that someone else started and goes on using."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

from parity_vllm import Loaded


class Attached(Loaded):
    def __init__(self, llm: Any, method: str | Callable[..., Any]) -> None:
        super().__init__()
        self._llm, self._method, self._salt = llm, method, ""
        self.lora_request: Any = None

    def on_ranks(self, name: str, **arguments: Any) -> list[Any]:
        return list(self._llm.collective_rpc(self._method, args=(name, arguments)))

    def generate(self, workload: dict[str, Any], recording: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            return super().generate(workload, recording)
        except BaseException:
            with contextlib.suppress(Exception):  # No probe may stay in the engine, also after Ctrl-C.
                self.on_ranks("finish")
            raise

    def _adapter(self, number: int | None, one_name: bool = False) -> Any:
        return None if number is None else self.lora_request

    def internals(self, adapter: int | None, **arguments: Any) -> list[Any]:
        """Generating has put the adapter in place. The probes know it by its id, less one."""
        number = None if adapter is None else self.lora_request.lora_int_id - 1
        return self.on_ranks("internals", adapter=number, **arguments)

    def _forget_prefixes(self) -> None:
        """Its owner's cache is left as it is, and our requests do not see it."""
        self._salt = uuid.uuid4().hex

    def _prompt(self, request: dict[str, Any]) -> dict[str, Any]:
        return super()._prompt(request) | {"cache_salt": self._salt}
