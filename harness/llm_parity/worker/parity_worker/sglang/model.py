"""One loaded model, driven through `sglang.Engine`."""

import contextlib
import importlib
import math
import multiprocessing
import shutil
import tempfile
import uuid
from typing import Any

from ..errors import BadArgumentError, EngineError, is_own
from ..identity import identify_sglang
from ..messages import Completion, Generate, Greeting, Load, Loaded, Request, Tokenise, Tokenised
from ..model import SHORT_PROMPT, TOKENS_UNTIL_ABORTED, TOP_LOGPROBS, Model, all_but_adapter, batches_of
from ..probes.messages import ExpectRequests, ProbeCall, ProbeReply
from ..wire import Result
from .messages import DescribeRunner, PlanTraffic
from .ranks import call_ranks

_NEEDED_LATER = ("sglang.srt.models.registry", "sglang.srt.entrypoints.openai.serving_tokenize")
_SWITCHED_OFF = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_FORCING_BIAS = 100.0


def preload() -> tuple[Greeting, type[Model]]:
    from sglang.srt.entrypoints.engine import Engine  # noqa: F401
    from sglang.srt.platforms import current_platform

    if current_platform.is_cpu():  # SGLang spawns its processes, and each would import it again. CUDA needs that.
        for name in _NEEDED_LATER:
            importlib.import_module(name)
        multiprocessing.set_start_method("fork", force=True)
        setattr(multiprocessing, "set_start_method", lambda *args, **options: None)  # noqa: B010
    return identify_sglang(), SglangModel


def loaded_as(model: Model, manager: Any) -> Loaded:
    runner = model.first_answer(DescribeRunner())
    settings = {"dtype": runner.dtype, "attention_backend_class": runner.attention_backend}
    return Loaded(runner.device, runner.has_graphs, settings, context=manager.max_req_input_len)


def adapter_number(manager: Any, name: str) -> int:
    """The probes know an adapter by its place among those that are loaded."""
    return list(manager.lora_registry.get_all_adapters()).index(name)


class SglangModel(Model):
    has_workers = True

    def __init__(self) -> None:
        self._engine: Any = None
        self._adapter_folders: list[str] = []
        self._salt, self._has_reloaded = "", False

    def load(self, call: Load) -> Loaded:
        from .engine import SglangEngine

        self._adapter_folders = call.adapters
        named = [f"adapter{number}={folder}" for number, folder in enumerate(call.adapters)]
        try:
            self._engine = SglangEngine(**call.arguments, **({"lora_paths": named} if named else {}))
        except TypeError as error:
            if any(repr(name) in str(error) for name in call.user_arguments):
                raise BadArgumentError(str(error)) from None
            raise
        return loaded_as(self, self._engine.tokenizer_manager)

    def on_ranks(self, call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
        return call_ranks(self._engine.collective_rpc, call)

    def _one_token(self, adapter: int | None) -> None:
        once = {"temperature": 0, "max_new_tokens": 1}
        lora = None if adapter is None else self._adapter_name(adapter)
        self._engine.generate(input_ids=SHORT_PROMPT, sampling_params=once, lora_path=lora, cache_salt=uuid.uuid4().hex)

    def run_one_step(self) -> None:
        self._one_token(None)

    def activate(self, adapter: int | None) -> None:
        if adapter is not None:
            self._one_token(adapter)

    def reload_weights(self, folder: str) -> None:
        _require(*self._engine.update_weights_from_disk(folder)[:2])
        self._has_reloaded = True

    def _adapter_name(self, adapter: int) -> str:
        return f"adapter{adapter}"

    def generate(self, call: Generate) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with self.recording(call.recording), tempfile.TemporaryDirectory() as scratch:
            for batch in batches_of(call, self._forget_prefixes):
                with contextlib.ExitStack() as loaded:
                    adapters = [self._adapter_for(request, call, scratch, loaded) for request in batch.values()]
                    completions.update(zip(batch, self._run_batch(batch, adapters, call), strict=True))
        return [completions[index] for index in range(len(call.requests))]

    def _forget_prefixes(self) -> None:
        """After a reload that is the engine's to do."""
        self._salt, self._has_reloaded = self._salt if self._has_reloaded else uuid.uuid4().hex, False

    def _adapter_for(self, request: Request, call: Generate, scratch: str, loaded: contextlib.ExitStack) -> str | None:
        if request.adapter is None or not call.one_adapter_name:
            return None if request.adapter is None else self._adapter_name(request.adapter)
        folder = self._adapter_folders[request.adapter]
        if request.in_place:
            folder = shutil.copytree(folder, f"{scratch}/adapter", ignore=all_but_adapter)
            loaded.callback(shutil.rmtree, folder)
        result = self._engine.load_lora_adapter("adapter", folder)
        _require(result.success, result.error_message)
        loaded.callback(self._engine.unload_lora_adapter, "adapter")
        return "adapter"

    def _run_batch(self, batch: dict[int, Request], adapters: list[str | None], call: Generate) -> list[Completion]:
        named = {uuid.uuid4().hex: request for request in batch.values()}
        if call.recording:
            self.tell_ranks(ExpectRequests(dict(zip(named, batch, strict=True))))
        self._plan_traffic(named, call)
        requests = list(named.values())
        outputs = self._engine.generate(
            input_ids=[request.token_ids for request in requests],
            sampling_params=[_sampling_parameters(request) for request in requests],
            rid=list(named),
            cache_salt=self._salt,
            lora_path=adapters if any(adapters) else None,
            return_logprob=call.wants_logprobs,
            top_logprobs_num=TOP_LOGPROBS * call.wants_logprobs,
            logprob_start_len=[0 if request.prompt_logprobs else -1 for request in requests],
        )
        return [_completion(output, request) for output, request in zip(outputs, requests, strict=True)]

    def _plan_traffic(self, named: dict[str, Request], call: Generate) -> None:
        plan = PlanTraffic(
            arrivals={name: request.arrives_at for name, request in named.items()},
            aborted_after={name: request.max_tokens for name, request in named.items() if request.aborted},
            step_tokens=min(filter(None, (request.step_tokens for request in named.values())), default=None),
            retracts=bool(call.cache_tokens),
            seed=sum(request.sampling.seed for request in named.values()),
        )
        self.tell_ranks(plan)

    def tokenise(self, call: Tokenise) -> Tokenised:
        from sglang.srt.entrypoints.openai.serving_tokenize import OpenAIServingTokenize

        manager, run = self._engine.tokenizer_manager, self._engine.loop.run_until_complete
        route = OpenAIServingTokenize(manager, self._engine.template_manager)
        return Tokenised(
            [list(run(manager._tokenize_texts(text))[0]) for text in call.texts],
            [run(_chat_tokens(route, chat)) for chat in call.chats],
            self._stop_tokens_among(call.stop_candidates),
            manager.model_config.get_default_sampling_params(),
        )

    def _stop_tokens_among(self, candidates: list[int]) -> list[int]:
        """Force each candidate, and return those at which the engine stops."""
        known = [token for token in candidates if token < self._engine.tokenizer_manager.model_config.vocab_size]
        forcing = [{"temperature": 0, "max_new_tokens": 2, "logit_bias": {str(one): _FORCING_BIAS}} for one in known]
        outputs = self._engine.generate(input_ids=[SHORT_PROMPT] * len(known), sampling_params=forcing) if known else []
        reasons = (output["meta_info"]["finish_reason"] for output in outputs)
        return [token for token, reason in zip(known, reasons, strict=True) if reason.get("matched") == token]

    def shut_down(self) -> None:
        if self._engine:
            self._engine.shutdown()


def _require(has_succeeded: bool, message: str) -> None:
    if not has_succeeded:
        raise EngineError(message)


async def _chat_tokens(route: Any, chat: dict[str, Any]) -> list[int] | str:
    from sglang.srt.entrypoints.openai.protocol import TokenizeRequest

    try:
        return list(await route._tokenize_chat_request(TokenizeRequest(**chat)))
    except Exception as error:
        if is_own(error):
            raise
        return f"{type(error).__name__}: {error}"[:300]


def _sampling_parameters(request: Request) -> dict[str, Any]:
    most = request.max_tokens + (TOKENS_UNTIL_ABORTED if request.aborted else 0)
    task = {"max_new_tokens": most, "stop": request.stop, "ignore_eos": not request.stop_at_eos}
    return _SWITCHED_OFF | request.sampling.filters | task


def _completion(output: dict[str, Any], request: Request) -> Completion:
    """Where it samples, its log-probabilities are those after the temperature, and are left out."""
    meta, kept = output["meta_info"], request.max_tokens if request.aborted else None
    steps = [] if request.sampling.temperature else meta.get("output_top_logprobs") or []
    prompt = meta.get("input_token_logprobs", [])[1:] if request.prompt_logprobs else []
    return Completion(
        token_ids=list(output["output_ids"])[:kept],
        text=None if request.aborted else output["text"],
        top=[[(token, _number(value)) for value, token, _ in step] for step in steps][:kept],
        finish=meta["finish_reason"]["type"],
        cached_tokens=meta.get("cached_tokens"),
        prompt_logprobs=[_number(value) for value, _, _ in prompt],
        preemptions=meta.get("num_retractions", 0),
    )


def _number(value: float | None) -> float:
    return math.nan if value is None else value
