"""`vllm serve`, which adds token ids and a tokenizer route to OpenAI's API."""

import re
from typing import Any, ClassVar, Self

from PIL import Image

from llm_parity.engines.protocol import EngineFailure, Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import (
    Chat,
    Dialect,
    Listed,
    Routing,
    logprobs,
    offered_models,
    text_of,
    token_ids,
)
from llm_parity.engines.servers.openai import completion_body
from llm_parity.records.api import ApiRequest, SamplerDesign
from llm_parity.records.images import image_part
from llm_parity.records.trace import Generated
from llm_parity.records.workload import Request
from llm_parity.system.pictures import url_of

_SWITCHED_OFF: dict[str, Any] = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
_NOT_FINITE = re.compile(rb"Out of range float values")  # Python's own words, where JSON is to be made of a NaN.


class VllmServe(Dialect):
    name = "vllm-serve"
    takes_token_ids = True
    sampler = SamplerDesign((("min-p-first",),), has_extras=True)
    lacks = lacks_in_completions = may_lack = ()
    truncating: ClassVar[dict[str, Any]] = {"truncate_prompt_tokens": -1}

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        if not any(item.get("owned_by") == "vllm" for item in offered_models(client)):
            return None
        return cls(client, (client.optional("/version") or {}).get("version"))

    def complete_as(self, request: Request, model: Listed, vocabulary: Vocabulary, routing: Routing) -> Generated:
        body = _SWITCHED_OFF | completion_body(request, model)
        body |= {"request_id": routing.request_id, "cache_salt": routing.salt}
        body |= {"add_special_tokens": False, "ignore_eos": not request.task.stop_at_eos}
        body |= {"logprobs": self.top_logprobs, "return_tokens_as_token_ids": True}
        # On a CPU, vLLM dies where it splits a seeded request's prompt. In `standard`, that would hide all else.
        if request.part or not self.may_crash:
            del body["seed"]
        route = "completions"
        if request.chat:
            route, body = "chat/completions", {key: value for key, value in body.items() if key != "prompt"}
            body |= {"messages": request.chat.messages, "return_token_ids": True, **self.asking_logprobs(is_chat=True)}
        try:
            reply = self.client.call(f"{self.client.api}/{route}", body, final=_NOT_FINITE)
        except Refused as refusal:
            if _NOT_FINITE.search(refusal.reply):
                text = "The engine's log-probabilities are not finite, so it could not write its answer."
                raise EngineFailure("gibberish", f"{text} {refusal}") from None
            raise

        def token_of(name: str) -> int:
            return int(name.removeprefix("token_id:"))

        choice, details = reply["choices"][0], (reply.get("usage") or {}).get("prompt_tokens_details")
        reported, cached = choice["logprobs"], int(details.get("cached_tokens") or 0) if details else None
        if request.chat:  # A parser may have changed its text.
            steps = [step["top_logprobs"] for step in reported["content"]]
            top = [logprobs((token_of(item["token"]), item["logprob"]) for item in step) for step in steps]
            ids, prompt = token_ids(choice["token_ids"]), token_ids(reply["prompt_token_ids"])
            return Generated(ids, None, top, text_of(choice["finish_reason"]), cached, prompt_ids=prompt)
        top = [logprobs((token_of(name), value) for name, value in step.items()) for step in reported["top_logprobs"]]
        ids = token_ids(map(token_of, reported["tokens"]))
        return Generated(ids, text_of(choice["text"]), top, text_of(choice["finish_reason"]), cached)

    def most_images(self, model: Listed) -> int:
        part = image_part(url_of(Image.new("RGB", (256, 64))))
        for count in (2, 1):
            chat = {"model": model.name, "messages": [{"role": "user", "content": [part] * count}]}
            if self.client.optional("/tokenize", chat):
                return count
        return 0

    def api_body(self, request: ApiRequest, body: dict[str, Any], name: str) -> dict[str, Any]:
        shown = {"return_token_ids": True, "return_tokens_as_token_ids": True, "request_id": name}
        return {"cache_salt": name} | body | shown

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        return token_ids(self.client.call("/tokenize", {"model": model.name, "prompt": text})["tokens"])

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        return token_ids(self.client.call("/tokenize", {"model": model.name, **chat})["tokens"])
