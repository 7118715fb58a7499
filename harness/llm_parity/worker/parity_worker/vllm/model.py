"""One loaded model, driven through vLLM's public class."""

import contextlib
import importlib
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .. import wire
from ..errors import is_own
from ..identity import identify_vllm
from ..messages import Completion, Generate, Greeting, Load, Loaded, Pool, Pooled, Request, Tokenise, Tokenised
from ..model import SHORT_PROMPT, TOKENS_UNTIL_ABORTED, TOP_LOGPROBS, Model, all_but_adapter, batches_of
from ..probes.messages import ExpectRequests, ProbeCall, ProbeReply
from ..wire import Result
from . import versions
from .registry import inspect_architectures_in_forks
from .traffic import Arrival, run_traffic

_NEEDED_LATER = (
    "vllm.model_executor.model_loader",
    "vllm.model_executor.layers.attention",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.cpu_worker",
)
_SWITCHED_OFF = {
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_IN_PLACE_ID = 999


def preload() -> tuple[Greeting, type[Model]]:
    """Import what every fork would, and say which vLLM this is."""
    from vllm import LLM  # noqa: F401
    from vllm.platforms import current_platform

    if current_platform.is_cpu():  # On a GPU these may start CUDA, which would rule out forking.
        for name in _NEEDED_LATER:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    inspect_architectures_in_forks()
    return identify_vllm(), VllmModel


class VllmModel(Model):
    def __init__(self) -> None:
        self._llm: Any = None
        self._rpc_method: str | Callable[..., str] = "parity_call"
        self._adapter_folders: list[str] = []
        self._spare_ids = itertools.count(1000)
        self._most_images = 0

    def load(self, call: Load) -> Loaded:
        from vllm import LLM
        from vllm.platforms import current_platform

        left_out = versions.unknown_arguments(call.arguments, call.user_arguments)
        arguments = {name: value for name, value in call.arguments.items() if name not in left_out}
        settings = versions.limit_cache_of_old_cpu_build(arguments.get("kv_cache_memory_bytes"))
        self.has_workers = any(arguments.get(f"{kind}_parallel_size", 1) != 1 for kind in ("tensor", "pipeline"))
        self.has_workers |= os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
        self._llm, self._adapter_folders = LLM(**arguments), call.adapters
        self._add_adapters()
        config = self._llm.llm_engine.vllm_config
        context, settings_of_all = config.model_config.max_model_len, settings | versions.compiler_choices(config)
        compiled, self._most_images = versions.is_compiled(config), versions.most_images(self._llm)
        return Loaded(current_platform.device_type, compiled, settings_of_all, left_out, context, self._most_images)

    def _add_adapters(self) -> None:
        """vLLM would read an adapter at its first request, and a refusal would then look like a crash."""
        for number in range(len(self._adapter_folders)):
            self.activate(number)

    def activate(self, adapter: int | None) -> None:
        if adapter is not None:
            self._llm.llm_engine.add_lora(self._lora_request(adapter))

    def reload_weights(self, folder: str) -> None:
        """As trainers do it. vLLM leaves the prefix cache to its caller."""
        versions.reload_weights(self._llm, folder)
        self._llm.reset_prefix_cache()
        self._add_adapters()

    def _lora_request(self, adapter: int, one_name: bool = False) -> Any:
        from vllm.lora.request import LoRARequest

        if one_name:
            return LoRARequest("adapter", next(self._spare_ids), self._adapter_folders[adapter])
        return LoRARequest(f"adapter{adapter}", adapter + 1, self._adapter_folders[adapter])

    def _lora_request_for(self, request: Request, one_name: bool, in_place_folder: str) -> Any:
        if request.adapter is None:
            return None
        if not request.in_place:
            return self._lora_request(request.adapter, one_name)
        shutil.rmtree(in_place_folder, ignore_errors=True)
        shutil.copytree(self._adapter_folders[request.adapter], in_place_folder, ignore=all_but_adapter)
        return versions.in_place_adapter("overwritten", _IN_PLACE_ID, in_place_folder)

    def on_ranks(self, call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
        return [wire.decode(reply) for reply in self._llm.collective_rpc(self._rpc_method, args=(wire.encode(call),))]

    def generate(self, call: Generate) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with self.recording(call.recording), tempfile.TemporaryDirectory() as scratch:
            for batch in batches_of(call, self._forget_prefixes):
                adapters = [
                    self._lora_request_for(request, call.one_adapter_name, f"{scratch}/adapter")
                    for request in batch.values()
                ]
                completions.update(zip(batch, self._run_batch(batch, adapters, call), strict=True))
                for adapter in adapters:
                    if call.one_adapter_name and adapter and adapter.lora_int_id != _IN_PLACE_ID:
                        self._llm.llm_engine.remove_lora(adapter.lora_int_id)
        return [completions[index] for index in range(len(call.requests))]

    def _forget_prefixes(self) -> None:
        self._llm.reset_prefix_cache()
        if self._most_images:
            self._llm.reset_mm_cache()
            self._llm.llm_engine.reset_encoder_cache()

    def pool(self, call: Pool) -> list[Pooled]:
        answers: list[Pooled] = []
        with self.recording(call.recording):
            for batch in call.batches:
                self._forget_prefixes()
                self._expect(batch.indexes, call.recording is not None)
                options: dict[str, Any] = {"use_tqdm": False}
                if batch.is_too_long:
                    options["tokenization_kwargs"] = {"truncate_prompt_tokens": -1}
                if call.task == "score":
                    outputs = self._llm.score(batch.queries, batch.texts, **options)
                    values = [[output.outputs.score] for output in outputs]
                else:
                    outputs = self._llm.encode(batch.texts, pooling_task=call.task, **options)
                    values = [output.outputs.data.flatten().tolist() for output in outputs]
                answers += map(Pooled, batch.indexes, values, (list(output.prompt_token_ids) for output in outputs))
        return answers

    def _expect(self, indexes: list[int], is_recording: bool) -> list[str]:
        """Return the ids that vLLM will give the next requests."""
        first_id = next(self._llm.request_counter) + 1
        ids = [str(first_id + offset) for offset in range(len(indexes))]
        if is_recording:
            self.tell_ranks(ExpectRequests(dict(zip(ids, indexes, strict=True))))
        return ids

    def _prompt_with_images(self, request: Request) -> Any:
        """Return it as vLLM itself decodes and processes it."""
        if request.text is None:
            return self._rendered(self._llm.chat, request.messages)
        from vllm.multimodal.utils import fetch_image

        images = {"image": [fetch_image(url) for url in request.images]}
        return self._rendered(self._llm.generate, {"prompt": request.text, "multi_modal_data": images})

    def _prompt(self, request: Request) -> dict[str, Any]:
        return {"prompt_token_ids": request.token_ids}

    def _run_batch(self, batch: dict[int, Request], adapters: list[Any], call: Generate) -> list[Completion]:
        requests = list(batch.values())
        prompts = [
            self._prompt_with_images(request) if request.images else self._prompt(request) for request in requests
        ]
        ids = self._expect(list(batch), call.recording is not None)
        parameters = [_sampling_parameters(request, call.wants_logprobs) for request in requests]
        step_tokens = min(filter(None, (request.step_tokens for request in requests)), default=None)
        needs_steps = any(request.arrives_at or request.aborted or request.images for request in requests)
        if not (call.cache_tokens or step_tokens or needs_steps):
            lora_requests = adapters if any(adapters) else None
            outputs = self._llm.generate(prompts, parameters, lora_request=lora_requests, use_tqdm=False)
            return [_completion(output) for output in outputs]
        arrivals = [
            Arrival(
                name, prompt, sampling, adapter, request.arrives_at, request.max_tokens if request.aborted else None
            )
            for name, prompt, sampling, adapter, request in zip(
                ids, prompts, parameters, adapters, requests, strict=True
            )
        ]
        run_traffic(self._llm.llm_engine, arrivals, call.cache_tokens, step_tokens)
        return [
            replace(
                _completion(arrival.output, arrival.abort_after),
                preemptions=arrival.preemptions,
                prompt_ids=list(arrival.output.prompt_token_ids) if request.images else None,
            )
            for arrival, request in zip(arrivals, requests, strict=True)
        ]

    def run_one_step(self) -> None:
        from vllm import SamplingParams

        if self._llm.llm_engine.model_config.runner_type == "pooling":
            task = "classify" if "classify" in self._llm.supported_tasks else "embed"
            self._llm.encode([{"prompt_token_ids": SHORT_PROMPT}], pooling_task=task, use_tqdm=False)
            return
        once = SamplingParams(temperature=0, max_tokens=1)
        self._llm.generate([{"prompt_token_ids": SHORT_PROMPT}], once, use_tqdm=False)

    def tokenise(self, call: Tokenise) -> Tokenised:
        stop_tokens = self._stop_tokens_among(call.stop_candidates)
        return Tokenised(
            [self._tokenise(self._llm.generate, text) for text in call.texts],
            [
                self._tokenise(partial(self._llm.chat, **_beside_messages(chat)), chat["messages"])
                for chat in call.chats
            ],
            stop_tokens,
            self._llm.llm_engine.model_config.get_diff_sampling_param(),
        )

    def _stop_tokens_among(self, candidates: list[int]) -> list[int]:
        """Force each candidate, and return those at which the engine stops."""
        from vllm import SamplingParams

        size = min(self._llm.llm_engine.model_config.get_vocab_size(), len(self._llm.get_tokenizer()))
        known = [token for token in candidates if token < size]
        forcing = [
            SamplingParams(temperature=0, max_tokens=2, **versions.forcing_parameters(self._llm, token))
            for token in known
        ]
        prompts = [{"prompt_token_ids": SHORT_PROMPT}] * len(known)
        outputs = self._llm.generate(prompts, forcing, use_tqdm=False) if known else []
        return list(itertools.compress(known, [output.outputs[0].finish_reason == "stop" for output in outputs]))

    def _tokenise(self, entry_point: Callable[..., Any], prompt: Any) -> list[int] | str:
        try:
            return list(_token_ids_of(self._rendered(entry_point, prompt)))
        except Exception as error:
            if is_own(error):
                raise
            return f"{type(error).__name__}: {error}"[:300]

    def _rendered(self, entry_point: Callable[..., Any], prompt: Any) -> Any:
        """Take the prompt down the path that a user's would take, and stop it just before the scheduler.

        An old release tokenises later than that. Its request runs, and its output is returned.
        """
        from vllm import SamplingParams

        engine = self._llm.llm_engine
        seen: list[Any] = []
        add_request = engine.add_request

        def intercept(request_id: str, rendered: Any, *rest: Any, **options: Any) -> Any:
            seen.append(rendered)
            has_tokens = _token_ids_of(rendered) is not None
            return request_id if has_tokens else add_request(request_id, rendered, *rest, **options)

        engine.add_request = intercept
        try:
            outputs = entry_point([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
            return outputs[0] if outputs else seen[0]
        finally:
            del engine.add_request

    def shut_down(self) -> None:
        """End the ranks, or remove the file through which they would meet."""
        with contextlib.suppress(Exception):
            from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

            if self.has_workers:
                self._llm.llm_engine.engine_core.shutdown()
            else:
                destroy_model_parallel()
                destroy_distributed_environment()


def _sampling_parameters(request: Request, logprobs: bool) -> Any:
    """Give every parameter, so that generation_config.json supplies none."""
    from vllm import SamplingParams

    sampling = request.sampling
    return SamplingParams(
        max_tokens=request.max_tokens + (TOKENS_UNTIL_ABORTED if request.aborted else 0),
        **_SWITCHED_OFF | sampling.filters,
        seed=sampling.seed if sampling.temperature else None,
        stop=request.stop,
        ignore_eos=not request.stop_at_eos,
        logprobs=TOP_LOGPROBS if logprobs else None,
        prompt_logprobs=1 if request.prompt_logprobs else None,
    )


def _token_ids_of(prompt: Any) -> Any:
    return (
        prompt.get("prompt_token_ids") or None
        if isinstance(prompt, dict)
        else getattr(prompt, "prompt_token_ids", None)
    )


def _beside_messages(chat: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in chat.items() if name != "messages"}


def _completion(output: Any, abort_after: int | None = None) -> Completion:
    """One step may give several tokens, so an aborted request may have some too many."""
    choice = output.outputs[0]
    prompt = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    return Completion(
        token_ids=list(choice.token_ids)[:abort_after],
        text=None if abort_after else choice.text,
        top=[[(token, item.logprob) for token, item in step.items()] for step in choice.logprobs or []][:abort_after],
        finish=choice.finish_reason or "abort",
        cached_tokens=output.num_cached_tokens,
        prompt_logprobs=[step[token].logprob if token in step else math.nan for token, step in prompt],
    )
