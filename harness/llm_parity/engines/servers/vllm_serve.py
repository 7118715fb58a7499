"""`vllm serve`, which adds token ids and a tokenizer route to OpenAI's API."""

import re
from typing import Any, Self

from llm_parity.engines.protocol import EngineFailure, Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import Chat, Dialect, Listed, logprobs, offered_models, text_of, token_ids
from llm_parity.engines.servers.openai import completion_body
from llm_parity.records.trace import Generated
from llm_parity.records.workload import Request

_SWITCHED_OFF: dict[str, Any] = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
_NOT_FINITE = re.compile(rb"Out of range float values")  # Python's own words, where JSON is to be made of a NaN.


class VllmServe(Dialect):
    name = "vllm-serve"
    takes_token_ids = True

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        if not any(item.get("owned_by") == "vllm" for item in offered_models(client)):
            return None
        return cls(client, (client.optional("/version") or {}).get("version"))

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        body = _SWITCHED_OFF | completion_body(request, model) | {"add_special_tokens": False}
        body |= {"ignore_eos": not request.task.stop_at_eos, "logprobs": 5, "return_tokens_as_token_ids": True}
        try:
            choice = self.client.call(f"{self.client.api}/completions", body, final=_NOT_FINITE)["choices"][0]
        except Refused as refusal:
            if _NOT_FINITE.search(refusal.reply):
                text = "The engine's log-probabilities are not finite, so it could not write its answer."
                raise EngineFailure("gibberish", f"{text} {refusal}") from None
            raise

        def token_of(name: str) -> int:
            return int(name.removeprefix("token_id:"))

        reported = choice["logprobs"]
        top = [logprobs((token_of(name), value) for name, value in step.items()) for step in reported["top_logprobs"]]
        ids = token_ids(map(token_of, reported["tokens"]))
        return Generated(ids, text_of(choice["text"]), top, text_of(choice["finish_reason"]))

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        return token_ids(self.client.call("/tokenize", {"model": model.name, "prompt": text})["tokens"])

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        return token_ids(self.client.call("/tokenize", {"model": model.name, **chat})["tokens"])
