"""Ollama, by its native API. Its OpenAI route puts every prompt into the chat template, and drops log-probabilities."""

from dataclasses import replace
from typing import Any, Self

from llm_parity.engines.protocol import EngineFailure, Vocabulary
from llm_parity.engines.servers.client import Client
from llm_parity.engines.servers.dialect import Chat, Dialect, Listed, has, prompt_text, text_of
from llm_parity.engines.servers.openai import piece_of
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request

_LEAST_CONTEXT = 4096
_SWITCHED_OFF = {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Ollama(Dialect):
    name = "ollama"
    behaviour = ApiBehaviour(logprobs="greedy")
    lacks = (*Dialect.lacks, "logit_bias")
    sampler = replace(Dialect.sampler, defaults={"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1})

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        reply = client.optional("/api/version")
        return cls(client, reply["version"]) if has(reply, "version") else None

    def _generate(self, text: str, model: Listed, options: dict[str, Any]) -> Any:
        body = {"model": model.name, "prompt": text, "raw": True, "stream": False, "logprobs": True, "top_logprobs": 5}
        return self.client.call("/api/generate", body | {"options": options})

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        options: dict[str, Any] = _SWITCHED_OFF | request.sampling.parameters
        options |= {"num_predict": request.max_tokens, "stop": list(request.task.stop)}
        if (length := len(request.token_ids) + request.max_tokens) >= _LEAST_CONTEXT:
            options["num_ctx"] = length + 1  # It would cut the prompt in silence.
        text = prompt_text(request, vocabulary)
        reply = self._generate(text, model, options)
        if not reply["done"]:
            message = "Ollama gave up on a request, as it does after 30 equal tokens. Give --max-tokens 30 or less."
            raise EngineFailure("inconclusive", message)
        return Generated(
            [],
            text_of(reply["response"]),
            finish=text_of(reply.get("done_reason")),
            prompt_ids=vocabulary.encode(text),
            ids_from_text=True,
            pieces=[piece_of(step) for step in reply.get("logprobs") or ()],
        )

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        return int(self._generate(text, model, {"num_predict": 1})["prompt_eval_count"])

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        body = {"model": model.name, **chat, "stream": False, "options": {"num_predict": 1}}
        return int(self.client.call("/api/chat", body)["prompt_eval_count"])
