"""Any OpenAI-compatible server."""

from typing import Any, Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import Dialect, Listed, number, prompt_text, text_of
from llm_parity.records.trace import ApiBehaviour, Generated, Piece
from llm_parity.records.workload import Request


def completion_body(request: Request, model: Listed) -> dict[str, Any]:
    body = {"model": model.name, "prompt": list(request.token_ids), "max_tokens": request.max_tokens}
    body |= {"frequency_penalty": 0, "presence_penalty": 0} | request.sampling.parameters
    if request.task.stop:
        body["stop"] = list(request.task.stop)
    return body


class OpenAi(Dialect):
    name = "openai-compatible"
    behaviour = ApiBehaviour(logprobs="greedy")
    may_wrap_prompts = True

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        return cls(client)

    def _call(self, body: dict[str, Any]) -> Any:
        return self.client.call(f"{self.client.api}/completions", body)

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        text = prompt_text(request, vocabulary)
        # From the most that such a server may take to the least.
        offers: list[dict[str, Any]] = [{"logprobs": 5}, {"logprobs": 5, "prompt": text}, {}, {"prompt": text}]
        for offer in offers:
            try:
                choice = self._call(completion_body(request, model) | offer)["choices"][0]
                break
            except Refused:
                if offer is offers[-1]:
                    raise
        return Generated(
            [],
            text_of(choice["text"]),
            finish=choice.get("finish_reason") and text_of(choice["finish_reason"]),
            prompt_ids=vocabulary.encode(text) if "prompt" in offer else None,
            ids_from_text=True,
            pieces=_pieces(choice.get("logprobs") or {}),
        )

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        return int(self._call({"model": model.name, "prompt": text, "max_tokens": 1})["usage"]["prompt_tokens"])


def _pieces(reported: dict[str, Any]) -> list[Piece]:
    if "content" in reported:  # The shape of the chat route, which some servers use here too.
        return [piece_of(step) for step in reported["content"] or ()]
    names = reported.get("tokens") or []
    tops = [step or {} for step in reported.get("top_logprobs") or [{}] * len(names)]
    pieces = []
    chosen_logprob: float | None
    for at, (name, top) in enumerate(zip(names, tops, strict=True)):
        values = {text_of(other): number(logprob) for other, logprob in top.items()}
        if reported.get("token_logprobs"):
            chosen_logprob = number(reported["token_logprobs"][at])
        else:  # All parts of characters have one name, so they overwrite each other's values.
            chosen_logprob = None if "\ufffd" in name else values[text_of(name)]
        pieces.append(Piece(text_of(name), chosen_logprob, values))
    return pieces


def piece_of(step: dict[str, Any]) -> Piece:
    # Where two tokens read alike, the likelier one is kept.
    top = {text_of(item["token"]): number(item["logprob"]) for item in reversed(step.get("top_logprobs") or ())}
    return Piece(text_of(step["token"]), number(step["logprob"]), top)
