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
from collections.abc import Callable
from typing import Any

from parity_identity import identify_vllm
from parity_model import SHORT_PROMPT, TOP, BadArgumentError, Model

_NEEDED_LATER = (
    "vllm.model_executor.model_loader",
    "vllm.model_executor.layers.attention",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.gpu_model_runner",
)


def preload() -> dict[str, Any]:
    """Imports what every fork would, and says which vLLM this is."""
    from vllm import LLM  # noqa: F401
    from vllm.platforms import current_platform

    # On a GPU these may start CUDA, which would rule out forking.
    for name in (*_NEEDED_LATER, "vllm.v1.worker.cpu_worker") if current_platform.is_cpu() else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    return identify_vllm()


def _require_known(arguments: dict[str, Any]) -> None:
    from vllm import LLM, EngineArgs

    known = {field.name for field in dataclasses.fields(EngineArgs)} | set(inspect.signature(LLM.__init__).parameters)
    for name in arguments.keys() - known:
        near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise BadArgumentError(f"this vLLM has no argument {name}.{near}")


class Loaded(Model):
    def __init__(self) -> None:
        self._llm: Any = None
        self._adapters: list[str] = []
        self._spare_ids = itertools.count(1000)

    def load(self, arguments: dict[str, Any], adapters: list[str]) -> dict[str, Any]:
        from vllm import LLM
        from vllm.platforms import current_platform

        _require_known(arguments)
        self.has_workers = any(arguments.get(f"{kind}_parallel_size", 1) != 1 for kind in ("tensor", "pipeline"))
        self.has_workers |= os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
        self._llm, self._adapters = LLM(**arguments), adapters
        # vLLM would read an adapter at its first request, and a refusal would then look like a crash.
        for number in range(len(adapters)):
            self._llm.llm_engine.add_lora(self._adapter(number))
        compilation = self._llm.llm_engine.vllm_config.compilation_config
        mode = getattr(compilation, "mode", None) or getattr(compilation, "level", None)
        return {"device": current_platform.device_type, "compiled": bool(mode)}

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
        self.on_ranks("record", **recording)
        for order, number in enumerate(sorted({request["batch"] for request in requests})):
            if order == 0 or not workload["warm_cache"]:
                self._llm.reset_prefix_cache()
            indexes = [index for index, request in enumerate(requests) if request["batch"] == number]
            first_id = next(self._llm.request_counter) + 1
            self.on_ranks("expect", requests={str(first_id + at): index for at, index in enumerate(indexes)})
            adapters = [self._adapter(requests[index]["adapter"], workload["one_adapter_name"]) for index in indexes]
            outputs = self._llm.generate(
                [{"prompt_token_ids": requests[index]["token_ids"]} for index in indexes],
                [_sampling(requests[index], logprobs=recording["forced"] is None) for index in indexes],
                lora_request=adapters if any(adapters) else None,
                use_tqdm=False,
            )
            replies.update(zip(indexes, map(_completion, outputs), strict=True))
            for adapter in filter(None, adapters) if workload["one_adapter_name"] else ():
                self._llm.llm_engine.remove_lora(adapter.lora_int_id)
        self.on_ranks("finish")
        return [replies[index] for index in range(len(requests))]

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
        forcing = [SamplingParams(temperature=0, max_tokens=2, allowed_token_ids=[token]) for token in known]
        prompts = [{"prompt_token_ids": SHORT_PROMPT}] * len(known)
        outputs = self._llm.generate(prompts, forcing, use_tqdm=False) if known else []
        stopped = [output.outputs[0].finish_reason == "stop" for output in outputs]
        return {
            "texts": [self._tokenise(self._llm.generate, text) for text in texts],
            "chats": [self._tokenise(self._llm.chat, chat) for chat in chats],
            "stop_tokens": list(itertools.compress(known, stopped)),
            "sampling_defaults": self._llm.llm_engine.model_config.get_diff_sampling_param(),
        }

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
        max_tokens=request["max_tokens"],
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


def _completion(output: Any) -> dict[str, Any]:
    choice = output.outputs[0]
    prompt = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    return {
        "token_ids": list(choice.token_ids),
        "text": choice.text,
        "top": [[[token, item.logprob] for token, item in step.items()] for step in choice.logprobs or []],
        "finish": choice.finish_reason,
        "cached_tokens": output.num_cached_tokens,
        "prompt_logprobs": [step[token].logprob if token in step else math.nan for token, step in prompt],
    }
