"""A plugin for a vLLM server. The harness's calls reach the ranks as vLLM's own do, between steps."""

import asyncio
import contextlib
import uuid
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from .. import wire
from ..listening import listen
from ..messages import Load, Loaded, ParseWithEach, SamplingDefaults
from ..model import SHORT_PROMPT, Model
from ..probes.messages import ProbeCall, ProbeReply, ProbeWeights
from ..wire import Call, Result
from .extension import call_probes
from .parsers import parse_with_each

_RPC_METHOD = "parity_plugin_call"


def register() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.worker.worker_base import WorkerBase

    if hasattr(WorkerBase, _RPC_METHOD):
        return
    setattr(WorkerBase, _RPC_METHOD, call_probes)
    init = AsyncLLM.__init__

    def init_and_listen(engine: Any, *args: Any, **options: Any) -> None:
        init(engine, *args, **options)
        with contextlib.suppress(RuntimeError):  # No event loop runs.
            listen(ServedModel(engine))

    setattr(AsyncLLM, "__init__", init_and_listen)  # noqa: B010


class ServedModel(Model):
    """It answers the probes' calls. Requests come through the server's own routes."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._loop, self._add_lora = engine, asyncio.get_running_loop(), engine.add_lora
        self._lora_requests: dict[str, Any] = {}
        self._adapters: list[str] = []
        engine.add_lora = self._note_adapter

    async def _note_adapter(self, request: Any) -> Any:
        self._lora_requests[request.lora_name] = request
        return await self._add_lora(request)

    def _wait_for(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def load(self, call: Load) -> Loaded:
        """The model is loaded already. `call.adapters` are the server's names for the case's."""
        from . import versions

        config, self._adapters = self._engine.vllm_config, call.adapters
        settings = {"dtype": str(config.model_config.dtype).removeprefix("torch."), **versions.compiler_choices(config)}
        return Loaded(config.device_config.device_type, versions.is_compiled(config), settings)

    def answer(self, call: Call[Any]) -> Any:
        if isinstance(call, ProbeWeights) and call.adapter is not None:
            request = self._lora_requests[self._adapters[call.adapter]]
            self._wait_for(self._add_lora(request))
            return self.on_ranks(replace(call, adapter=request.lora_int_id - 1))  # The probes know it by its id.
        if isinstance(call, SamplingDefaults):
            return self._engine.model_config.get_diff_sampling_param()
        if isinstance(call, ParseWithEach):
            return parse_with_each(self._engine.get_tokenizer(), call)
        return super().answer(call)

    def activate(self, adapter: int | None) -> None:
        pass

    def on_ranks(self, call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
        replies = self._wait_for(self._engine.collective_rpc(_RPC_METHOD, args=(wire.encode(call),)))
        return [wire.decode(reply) for reply in replies]

    def run_one_step(self) -> None:
        from vllm import SamplingParams

        async def generate() -> None:
            once = SamplingParams(temperature=0, max_tokens=1)
            async for _ in self._engine.generate({"prompt_token_ids": SHORT_PROMPT}, once, uuid.uuid4().hex):
                pass

        self._wait_for(generate())
