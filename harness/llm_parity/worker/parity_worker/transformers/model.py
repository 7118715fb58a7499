"""One loaded model, driven through transformers' `generate` with its KV cache."""

import contextlib
import pkgutil
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from ..errors import BadArgumentError, is_own
from ..identity import identify_transformers
from ..messages import Completion, Generate, Greeting, Load, Loaded, Request, Tokenise, Tokenised
from ..model import SHORT_PROMPT, TOP_LOGPROBS, Model
from ..probes.messages import ExpectRequests, ProbeCall, ProbeReply
from ..probes.rank import RankProbes
from ..wire import Result
from .host import TransformersHost

_FOR_GENERATING = ("cache_implementation", "cache_config", "prefill_chunk_size")


def preload() -> tuple[Greeting, type[Model]]:
    transformers.logging.disable_progress_bar()
    return identify_transformers(), TransformersModel


class TransformersModel(Model):
    def load(self, call: Load) -> Loaded:
        arguments = dict(call.arguments)
        source, device, patch = (arguments.pop(name, None) for name in ("model", "device", "patch"))
        self._settings = {name: arguments.pop(name) for name in _FOR_GENERATING if name in arguments}
        patch = patch and _imported(patch)
        _require_valid(device, self._settings)
        trust = {"trust_remote_code": arguments.get("trust_remote_code", False)}
        self._tokenizer = AutoTokenizer.from_pretrained(arguments.pop("tokenizer", source), **trust)
        config = AutoConfig.from_pretrained(source, **trust)
        is_multimodal = (
            "text_config" in config.sub_configs and type(config) in AutoModelForImageTextToText._model_mapping
        )
        if arguments.pop("load_in_4bit", False):
            arguments["quantization_config"] = _four_bits(arguments["dtype"])
        kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        self._model = inner = kind.from_pretrained(source, device_map=device, weights_only=True, **arguments)
        stops = inner.generation_config.eos_token_id
        self._stops = [stops] if isinstance(stops, int) else list(stops or ())
        inner.generation_config = GenerationConfig()  # Each request gives every setting.
        if patch:
            patch(model=inner)
        self._add_adapters(call.adapters)
        self._host = TransformersHost(inner)
        self._probes = RankProbes(lambda: self._host)
        settings = {"use_kernels": bool(getattr(inner, "use_kernels", False))}
        return Loaded(inner.device.type, compiled=False, settings=settings)

    def _add_adapters(self, folders: list[str]) -> None:
        self._has_adapters = bool(folders)
        for number, folder in enumerate(folders):
            if number:
                self._model.load_adapter(folder, f"adapter{number}")
            else:
                from peft import PeftModel

                self._model = PeftModel.from_pretrained(self._model, folder, "adapter0")

    def on_ranks(self, call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
        return [self._probes.reply_to(call)]

    def activate(self, adapter: int | None) -> None:
        if self._has_adapters:
            self._model.set_adapter(f"adapter{adapter or 0}", inference_mode=True)

    def run_one_step(self) -> None:
        self._generate("survey", SHORT_PROMPT, max_new_tokens=1, prefill_chunk_size=None)

    def _generate(self, name: str, prompt: list[int], **settings: Any) -> Any:
        self._host.begin(name, len(prompt))
        tokens = torch.tensor([prompt], device=self._host.device)
        fixed = {"use_cache": True, "disable_compile": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return self._model.generate(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), **fixed, **self._settings | settings
        )

    def generate(self, call: Generate) -> list[Completion]:
        completions = []
        with self.recording(call.recording):
            self.tell_ranks(ExpectRequests({str(index): index for index in range(len(call.requests))}))
            for index, request in enumerate(call.requests):
                with self._adapter(request.adapter):
                    completions.append(self._complete(str(index), request, call.wants_logprobs))
        for index, request in enumerate(call.requests):
            if request.prompt_logprobs:
                with self._adapter(request.adapter):
                    logprobs = self._prompt_logprobs(request.token_ids)
                completions[index] = replace(completions[index], prompt_logprobs=logprobs)
        return completions

    def _adapter(self, number: int | None) -> contextlib.AbstractContextManager[Any]:
        self.activate(number)
        return self._model.disable_adapter() if self._has_adapters and number is None else contextlib.nullcontext()

    def _complete(self, name: str, request: Request, logprobs: bool) -> Completion:
        prompt, sampling, stops = request.token_ids, request.sampling, self._stops if request.stop_at_eos else []
        settings: dict[str, Any] = {
            "max_new_tokens": request.max_tokens,
            "eos_token_id": stops or None,
            "output_logits": logprobs,
        }
        if sampling.temperature:
            torch.manual_seed(sampling.seed)
            settings |= {"do_sample": True, "top_k": 0} | sampling.filters
        if request.stop:
            settings |= {"stop_strings": request.stop, "tokenizer": self._tokenizer}
        output = self._generate(name, prompt, **settings)
        tokens = output.sequences[0, len(prompt) :].tolist()
        shown = tokens[:-1] if tokens[-1] in stops else tokens
        before, whole = (self._tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + shown))
        text = whole[len(before) :]
        ends = [text.index(stop) for stop in request.stop if stop in text]
        return Completion(
            token_ids=tokens,
            text=text[: min(ends, default=None)],
            top=[_top(logits[0], token) for logits, token in zip(output.logits or (), tokens, strict=False)],
            finish="stop" if ends or tokens[-1] in stops else "length",
        )

    def _prompt_logprobs(self, prompt: list[int]) -> list[float]:
        """`generate` keeps only the last logits, so this is a forward pass of its own, as in training."""
        tokens = torch.tensor([prompt], device=self._host.device)
        with torch.inference_mode():
            logits = self._model(input_ids=tokens, use_cache=False).logits[0, -len(prompt) : -1]
        return list(logits.float().log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist())

    def tokenise(self, call: Tokenise) -> Tokenised:
        return Tokenised(
            texts=[self._tokenizer.encode(text) for text in call.texts],
            chats=[self._tokenise_chat(chat) for chat in call.chats],
            stop_tokens=[token for token in call.stop_candidates if token in self._stops],
        )

    def _tokenise_chat(self, chat: Any) -> list[int] | str:
        try:
            settings = {
                "add_generation_prompt": True,
                "tools": chat.get("tools"),
                **chat.get("chat_template_kwargs", {}),
            }
            return list(self._tokenizer.apply_chat_template(chat["messages"], return_dict=False, **settings))
        except Exception as error:
            if is_own(error):
                raise
            return f"{type(error).__name__}: {error}"[:300]


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadArgumentError(f"patch={name} names no function ({error}). Write it as module:function.") from None


def _require_valid(device: str, settings: dict[str, Any]) -> None:
    try:
        torch.zeros(1, device=device)
        GenerationConfig(**settings)
    except Exception as error:
        raise BadArgumentError(f"an --engine-arg does not work here: {error}") from None


def _four_bits(dtype: str) -> Any:
    """As vLLM quantises in flight."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _top(logits: torch.Tensor, token: int) -> list[tuple[int, float]]:
    logprobs = logits.float().log_softmax(-1)
    likeliest = logprobs.topk(min(TOP_LOGPROBS, len(logprobs))).indices.tolist()
    return [(candidate, float(logprobs[candidate])) for candidate in {token, *likeliest}]
