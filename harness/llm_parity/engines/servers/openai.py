"""Any OpenAI-compatible server, and `vllm serve`, which adds token ids and a tokenizer route."""

from dataclasses import replace
from itertools import takewhile
from typing import Any, Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import Chat, Dialect, Listed, has, logprobs, prompt_text, token_ids
from llm_parity.records.case import Request
from llm_parity.records.trace import Completion


def _body(request: Request, model: Listed) -> dict[str, Any]:
    body = {"model": model.name, "prompt": list(request.token_ids), "max_tokens": request.max_tokens}
    body |= {"temperature": request.temperature, "top_p": request.top_p, "seed": request.seed}
    return (
        body | {"frequency_penalty": 0, "presence_penalty": 0} | ({"stop": list(request.stop)} if request.stop else {})
    )


class OpenAi(Dialect):
    name = "openai-compatible"

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        return cls(client)

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Completion:
        text = prompt_text(request, vocabulary)
        # From the most that such a server may take to the least.
        offers: list[dict[str, Any]] = [{"logprobs": 5}, {"logprobs": 5, "prompt": text}, {}, {"prompt": text}]
        for offer in offers:
            try:
                choice = self.client.call("/v1/completions", _body(request, model) | offer)["choices"][0]
                break
            except Refused:
                if offer is offers[-1]:
                    raise
        completion = Completion([], str(choice["text"]), finish=choice.get("finish_reason"), ids_from_text=True)
        if "prompt" in offer:
            completion = replace(completion, prompt_ids=vocabulary.encode(text))
        given = choice.get("logprobs") or {}
        if not given.get("tokens"):
            return replace(completion, token_ids=_guess_ids(request, choice["text"], vocabulary))
        # A token that is part of a character cannot be told from its text, and the comparison ends there.
        ids = list(takewhile(lambda token: token is not None, map(vocabulary.token_for, given["tokens"])))
        steps = given.get("top_logprobs") or [
            dict([pair]) for pair in zip(given["tokens"], given["token_logprobs"], strict=True)
        ]
        known = ([(vocabulary.token_for(name), value) for name, value in (step or {}).items()] for step in steps)
        top = [logprobs(pair for pair in step if pair[0] is not None) for step in known]
        return replace(completion, token_ids=token_ids(ids), top=[] if request.temperature else top[: len(ids)])

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        body = {"model": model.name, "prompt": text, "max_tokens": 1}
        return int(self.client.call("/v1/completions", body)["usage"]["prompt_tokens"])


def _guess_ids(request: Request, text: str, vocabulary: Vocabulary) -> list[int]:
    # After a line break, since tokenizers treat the start of a text specially.
    text = text.partition("\ufffd")[0]
    for anchor in ("\n", "0", ""):
        before, ids = (vocabulary.encode(part, special=False) for part in (anchor, anchor + text))
        if ids[: len(before)] == before:
            break
    return ids[len(before) :][: request.max_tokens]


class VllmServe(Dialect):
    name = "vllm-serve"

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        listing = client.optional("/v1/models")
        if not has(listing, "data") or not any(item.get("owned_by") == "vllm" for item in listing["data"]):
            return None
        return cls(client, (client.optional("/version") or {}).get("version"))

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Completion:
        body = _body(request, model) | {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "add_special_tokens": False}
        body |= {"ignore_eos": not request.stop_at_eos, "logprobs": 5, "return_tokens_as_token_ids": True}
        choice = self.client.call("/v1/completions", body)["choices"][0]

        def number(name: str) -> int:
            return int(name.removeprefix("token_id:"))

        given = choice["logprobs"]
        top = [logprobs((number(name), value) for name, value in step.items()) for step in given["top_logprobs"]]
        return Completion(token_ids(map(number, given["tokens"])), str(choice["text"]), top, choice["finish_reason"])

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        return token_ids(self.client.call("/tokenize", {"model": model.name, "prompt": text})["tokens"])

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        return token_ids(self.client.call("/tokenize", {"model": model.name, "messages": chat})["tokens"])
