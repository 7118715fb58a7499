"""One loaded model, driven through vLLM's public class."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import importlib
import inspect
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from parity_errors import BadArgumentError, UnsupportedError, is_own
from parity_identity import identify_vllm
from parity_model import SHORT_PROMPT, TOP, Model
from parity_vllm_registry import inspect_architectures_in_forks
from parity_vllm_traffic import Arrival, run_traffic

_NEEDED_LATER = (
    "vllm.model_executor.model_loader",
    "vllm.model_executor.layers.attention",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.gpu_model_runner",
)
_ONLY_FOR_SPEED = ("language_model_only",)
_IN_PLACE_ID = 999
_UNTIL_ABORTED = 16


def preload() -> dict[str, Any]:
    """Imports what every fork would, and says which vLLM this is."""
    from vllm import LLM  # noqa: F401
    from vllm.platforms import current_platform

    # On a GPU these may start CUDA, which would rule out forking.
    for name in (*_NEEDED_LATER, "vllm.v1.worker.cpu_worker") if current_platform.is_cpu() else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    inspect_architectures_in_forks()
    return identify_vllm()


def _unknown_arguments(arguments: dict[str, Any], given: list[str]) -> list[str]:
    """Return those of the harness's own that an older release lacks, and can do without. Refuse any other."""
    from vllm import LLM, EngineArgs

    known = {field.name for field in dataclasses.fields(EngineArgs)} | set(inspect.signature(LLM.__init__).parameters)
    unknown = [name for name in arguments if name not in known]
    for name in unknown:
        if name in given or name not in _ONLY_FOR_SPEED:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise BadArgumentError(f"this vLLM has no argument {name}.{near}")
    return unknown


def _bound_cache_of_old_cpu_build(size: int | None) -> dict[str, str]:
    """Those ignore kv_cache_memory_bytes, and take half of the machine's memory unless this variable is set."""
    from vllm.config import CacheConfig
    from vllm.platforms import current_platform

    if not size or not current_platform.is_cpu() or not hasattr(CacheConfig, "cpu_kvcache_space_bytes"):
        return {}
    return {"VLLM_CPU_KVCACHE_SPACE": os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(math.ceil(size / 2**30)))}


class Loaded(Model):
    def __init__(self) -> None:
        self._llm: Any = None
        self._adapters: list[str] = []
        self._spare_ids = itertools.count(1000)

    def load(self, arguments: dict[str, Any], given: list[str], adapters: list[str]) -> dict[str, Any]:
        from vllm import LLM
        from vllm.platforms import current_platform

        left_out = _unknown_arguments(arguments, given)
        arguments = {name: value for name, value in arguments.items() if name not in left_out}
        settings = _bound_cache_of_old_cpu_build(arguments.get("kv_cache_memory_bytes"))
        self.has_workers = any(arguments.get(f"{kind}_parallel_size", 1) != 1 for kind in ("tensor", "pipeline"))
        self.has_workers |= os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
        self._llm, self._adapters = LLM(**arguments), adapters
        self._add_adapters()
        compilation = self._llm.llm_engine.vllm_config.compilation_config
        mode = getattr(compilation, "mode", None) or getattr(compilation, "level", None)
        return {
            "device": current_platform.device_type,
            "compiled": bool(mode),
            "settings": settings,
            "left_out": left_out,
        }

    def _add_adapters(self) -> None:
        """vLLM would read an adapter at its first request, and a refusal would then look like a crash."""
        for number in range(len(self._adapters)):
            self._llm.llm_engine.add_lora(self._adapter(number))

    def reload(self, folder: str) -> None:
        """As trainers do it. vLLM leaves the prefix cache to its caller."""
        try:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        except TypeError as error:
            if "weights_path" in str(error):
                raise UnsupportedError("this vLLM does not support reloading from another folder") from error
            raise
        self._llm.reset_prefix_cache()
        self._add_adapters()

    def _adapter_for(self, request: dict[str, Any], workload: dict[str, Any], folder: str) -> Any:
        from vllm.lora.request import LoRARequest

        if request["adapter"] is None or not request.get("in_place"):
            return self._adapter(request["adapter"], workload["one_adapter_name"])
        if not hasattr(LoRARequest, "load_inplace"):
            raise UnsupportedError("this vLLM does not support loading an adapter in place")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._adapters[request["adapter"]], folder, ignore=_all_but_adapter)
        return LoRARequest("overwritten", _IN_PLACE_ID, folder, load_inplace=True)

    def _adapter(self, number: int | None, one_name: bool = False) -> Any:
        from vllm.lora.request import LoRARequest

        if number is None:
            return None
        if one_name:
            return LoRARequest("adapter", next(self._spare_ids), self._adapters[number])
        return LoRARequest(f"adapter{number}", number + 1, self._adapters[number])

    def on_ranks(self, name: str, **arguments: Any) -> list[Any]:
        return list(self._llm.collective_rpc("parity_call", args=(name, arguments)))

    def generate(self, workload: dict[str, Any], recording: dict[str, Any]) -> list[dict[str, Any]]:
        requests = workload["requests"]
        replies: dict[int, dict[str, Any]] = {}
        self.steer_recorder("record", **recording)
        with tempfile.TemporaryDirectory() as scratch:
            for order, number in enumerate(sorted({request["batch"] for request in requests})):
                if order == 0 or not workload["warm_cache"]:
                    self._forget_prefixes()
                batch = {index: request for index, request in enumerate(requests) if request["batch"] == number}
                adapters = [self._adapter_for(request, workload, f"{scratch}/adapter") for request in batch.values()]
                given = self._run_batch(batch, adapters, workload.get("cache_tokens"), recording["forced"] is None)
                replies.update(zip(batch, given, strict=True))
                for adapter in filter(None, adapters) if workload["one_adapter_name"] else ():
                    if adapter.lora_int_id != _IN_PLACE_ID:
                        self._llm.llm_engine.remove_lora(adapter.lora_int_id)
        self.steer_recorder("finish")
        return [replies[index] for index in range(len(requests))]

    def _forget_prefixes(self) -> None:
        self._llm.reset_prefix_cache()

    def _prompt(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"prompt_token_ids": request["token_ids"]}

    def _run_batch(
        self, batch: dict[int, dict[str, Any]], adapters: list[Any], cache_tokens: int | None, logprobs: bool
    ) -> list[dict[str, Any]]:
        first_id = next(self._llm.request_counter) + 1
        names, requests = [str(first_id + at) for at in range(len(batch))], list(batch.values())
        self.steer_recorder("expect", requests=dict(zip(names, batch, strict=True)))
        prompts, sampling = list(map(self._prompt, requests)), [_sampling(one, logprobs) for one in requests]
        if not cache_tokens and not any(one.get("arrives_at") or one.get("aborted") for one in requests):
            lora = adapters if any(adapters) else None
            return list(map(_completion, self._llm.generate(prompts, sampling, lora_request=lora, use_tqdm=False)))
        arrivals = [
            Arrival(name, prompt, how, adapter, one.get("arrives_at", 0), one.get("aborted") and one["max_tokens"])
            for name, prompt, how, adapter, one in zip(names, prompts, sampling, adapters, requests, strict=True)
        ]
        run_traffic(self._llm.llm_engine, arrivals, cache_tokens)
        return [_completion(one.output, one.abort_after) | {"preemptions": one.preemptions} for one in arrivals]

    def run_one_step(self) -> None:
        from vllm import SamplingParams

        once = SamplingParams(temperature=0, max_tokens=1)
        self._llm.generate([{"prompt_token_ids": SHORT_PROMPT}], once, use_tqdm=False)

    def activate(self, adapter: int | None) -> None:
        if adapter is not None:
            self._llm.llm_engine.add_lora(self._adapter(adapter))

    def text(self, texts: list[str], chats: list[Any], stop_candidates: list[int]) -> dict[str, Any]:
        from vllm import SamplingParams

        # Each candidate is forced, to see whether the engine stops at it.
        size = min(self._llm.llm_engine.model_config.get_vocab_size(), len(self._llm.get_tokenizer()))
        known = [token for token in stop_candidates if token < size]
        forcing = [SamplingParams(temperature=0, max_tokens=2, **self._forcing(token)) for token in known]
        prompts = [{"prompt_token_ids": SHORT_PROMPT}] * len(known)
        outputs = self._llm.generate(prompts, forcing, use_tqdm=False) if known else []
        stopped = [output.outputs[0].finish_reason == "stop" for output in outputs]
        return {
            "texts": [self._tokenise(self._llm.generate, text) for text in texts],
            "chats": [
                self._tokenise(partial(self._llm.chat, **_beside_messages(chat)), chat["messages"]) for chat in chats
            ],
            "stop_tokens": list(itertools.compress(known, stopped)),
            "sampling_defaults": self._llm.llm_engine.model_config.get_diff_sampling_param(),
        }

    def _forcing(self, token: int) -> dict[str, Any]:
        """Old releases widen the logits for adapters' tokens, and then crash on `allowed_token_ids`."""
        if getattr(self._llm.llm_engine.vllm_config.lora_config, "lora_extra_vocab_size", 0):
            return {"logit_bias": {token: 100.0}}
        return {"allowed_token_ids": [token]}

    def _tokenise(self, entry_point: Callable[..., Any], prompt: Any) -> list[int] | str:
        """Takes the prompt down the path that a user's would take, and stops it just before the scheduler."""
        from vllm import SamplingParams

        engine = self._llm.llm_engine
        seen: list[Any] = []
        add_request = engine.add_request

        def intercept(request_id: str, rendered: Any, *rest: Any, **options: Any) -> Any:
            fields = rendered if isinstance(rendered, dict) else {}
            seen.append(fields.get("prompt_token_ids") or getattr(rendered, "prompt_token_ids", None))
            return request_id if seen[-1] is not None else add_request(request_id, rendered, *rest, **options)

        engine.add_request = intercept
        try:
            outputs = entry_point([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
            return list(outputs[0].prompt_token_ids if outputs else seen[0])
        except Exception as error:
            if is_own(error):
                raise
            return f"{type(error).__name__}: {error}"[:300]
        finally:
            del engine.add_request

    def shut_down(self) -> None:
        """Ends what would outlast this process: the ranks, or the file through which they would meet."""
        with contextlib.suppress(Exception):
            from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

            if self.has_workers:
                self._llm.llm_engine.engine_core.shutdown()
            else:
                destroy_model_parallel()
                destroy_distributed_environment()


def _sampling(request: dict[str, Any], logprobs: bool) -> Any:
    """Every parameter is given, so that generation_config.json supplies none."""
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=request["max_tokens"] + (_UNTIL_ABORTED if request.get("aborted") else 0),
        temperature=request["temperature"],
        top_p=request["top_p"],
        top_k=-1,
        min_p=0.0,
        repetition_penalty=1.0,
        presence_penalty=0.0,
        frequency_penalty=0.0,
        seed=request["seed"] if request["temperature"] else None,
        stop=list(request["stop"]),
        ignore_eos=not request["stop_at_eos"],
        logprobs=TOP if logprobs else None,
        prompt_logprobs=1 if request["prompt_logprobs"] else None,
    )


def _beside_messages(chat: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in chat.items() if name != "messages"}


def _all_but_adapter(folder: str, names: list[str]) -> list[str]:
    """A trainer's folder also has checkpoints and optimiser states."""
    return [name for name in names if not name.startswith("adapter_")]


def _completion(output: Any, abort_after: int | None = None) -> dict[str, Any]:
    """One step may give several tokens, so an aborted request may have some too many."""
    choice, end = output.outputs[0], abort_after or None
    prompt = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    return {
        "token_ids": list(choice.token_ids)[:end],
        "text": None if abort_after else choice.text,
        "top": [[[token, item.logprob] for token, item in step.items()] for step in choice.logprobs or []][:end],
        "finish": choice.finish_reason or "abort",
        "cached_tokens": output.num_cached_tokens,
        "prompt_logprobs": [step[token].logprob if token in step else math.nan for token, step in prompt],
    }
