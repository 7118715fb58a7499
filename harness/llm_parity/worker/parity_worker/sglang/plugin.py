"""A plugin for an SGLang server. The harness's calls reach the ranks as SGLang's own do, between steps."""

import asyncio
import uuid
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from ..listening import listen
from ..messages import Load, Loaded, ParseWithEach, SamplingDefaults
from ..model import SHORT_PROMPT, Model
from ..probes.messages import ProbeCall, ProbeReply, ProbeWeights
from ..wire import Call, Result
from .model import adapter_number, loaded_as
from .parsers import parse_with_each
from .ranks import answer_calls, call_ranks


def register() -> None:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    answer_calls()
    init = TokenizerManager.__init__

    def init_and_listen(manager: Any, *args: Any, **options: Any) -> None:
        init(manager, *args, **options)
        listen(ServedModel(manager))

    setattr(TokenizerManager, "__init__", init_and_listen)  # noqa: B010


class ServedModel(Model):
    """It answers the probes' calls. Requests come through the server's own routes."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._adapters: list[str] = []

    def _wait_for(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._manager.event_loop).result()

    def load(self, call: Load) -> Loaded:
        """The model is loaded already. `call.adapters` are the server's names for the case's."""
        self._adapters = call.adapters
        return loaded_as(self, self._manager)

    def answer(self, call: Call[Any]) -> Any:
        if isinstance(call, ProbeWeights) and call.adapter is not None:
            name = self._adapters[call.adapter]
            self._one_token(name)
            return self.on_ranks(replace(call, adapter=adapter_number(self._manager, name)))
        if isinstance(call, SamplingDefaults):
            return self._manager.model_config.get_default_sampling_params()
        if isinstance(call, ParseWithEach):
            return parse_with_each(self._manager.tokenizer, call)
        return super().answer(call)

    def activate(self, adapter: int | None) -> None:
        pass

    def on_ranks(self, call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
        from sglang.srt.managers.io_struct import RpcReqInput

        def collective_rpc(method: str, **parameters: str) -> None:
            self._wait_for(self._manager.collective_rpc(RpcReqInput(method=method, parameters=parameters)))

        return call_ranks(collective_rpc, call)

    def run_one_step(self) -> None:
        self._one_token(None)

    def _one_token(self, adapter: str | None) -> None:
        from sglang.srt.managers.io_struct import GenerateReqInput

        async def generate() -> None:
            once = {"temperature": 0, "max_new_tokens": 1}
            request = GenerateReqInput(
                input_ids=SHORT_PROMPT, sampling_params=once, lora_path=adapter, cache_salt=uuid.uuid4().hex
            )
            async for _ in self._manager.generate_request(request, None):
                pass

        self._wait_for(generate())
