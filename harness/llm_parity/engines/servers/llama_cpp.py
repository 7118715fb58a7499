"""llama.cpp's server, by its native API."""

from dataclasses import replace
from typing import Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import Chat, Dialect, Listed, has, logprobs, token_ids
from llm_parity.records.case import Request
from llm_parity.records.trace import Completion

_BROKEN_TEXT = "Failed to parse input"


class LlamaServer(Dialect):
    name = "llama.cpp"

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        props = client.optional("/props")
        if not has(props, "default_generation_settings"):
            return None
        return cls(client, props.get("build_info"), props.get("model_path"))

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Completion:
        body = {
            "model": model.name,
            "prompt": list(request.token_ids),
            "n_predict": request.max_tokens,
            "samplers": ["temperature", "top_p"],  # Its own order cuts the nucleus before the temperature applies.
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            "stop": list(request.stop),
            "n_probs": 20,
            "return_tokens": True,
            "cache_prompt": False,
        }
        # ignore_eos is not sent: llama.cpp meets it by banning the token, which changes what is greedy.
        try:
            reply = self.client.call("/completion", body, final=_BROKEN_TEXT.encode())
        except Refused as refusal:
            if _BROKEN_TEXT not in str(refusal):
                raise
            self.notes.add("llama.cpp fails where its own text is not valid UTF-8, so some requests were cut short.")
            shorter = request.but(max_tokens=request.max_tokens // 2)
            return (
                replace(self.complete(shorter, model, vocabulary), text=None) if shorter.max_tokens else Completion([])
            )
        ids, steps = token_ids(reply["tokens"]), list(reply.get("completion_probabilities") or [])
        top = []
        for token in ids:
            # It gives no probabilities for a token that ends in the middle of a character.
            given = steps.pop(0)["top_logprobs"] if steps and steps[0]["id"] == token else []
            top.append(logprobs((item["id"], item["logprob"]) for item in given))
        finish = "length" if reply.get("stop_type") == "limit" else "stop"
        return Completion(ids, str(reply["content"]), top, finish)

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        body = {"model": model.name, "content": text, "add_special": True}
        return token_ids(self.client.call("/tokenize", body)["tokens"])

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        return self.tokenise(
            self.client.call("/apply-template", {"model": model.name, "messages": chat})["prompt"], model
        )
