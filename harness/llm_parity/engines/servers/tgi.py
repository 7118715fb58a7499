"""Text Generation Inference, by its native API. It takes text only."""

from typing import Any, Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client
from llm_parity.engines.servers.dialect import Chat, Dialect, Listed, has, logprobs, prompt_text, text_of, token_ids
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request

_TOP = 5  # The default of --max-top-n-tokens.


def generate_body(request: Request, text: str, model: Listed) -> dict[str, Any]:
    parameters = {"max_new_tokens": request.max_tokens, "details": True, "top_n_tokens": _TOP}
    parameters |= {"do_sample": bool(request.sampling.temperature), "return_full_text": False}
    extra: dict[str, Any] = {"stop": list(request.task.stop)}
    if request.sampling.temperature:  # TGI's API rules out a temperature of 0, a top-p of 1 and a seed of 0.
        extra |= request.sampling.parameters | {"seed": request.sampling.seed + 1}
        if request.sampling.top_p == 1:
            del extra["top_p"]
    if model.is_adapter:
        extra["adapter_id"] = model.name
    return {"inputs": text, "parameters": parameters | extra}


def read_reply(reply: Any, request: Request, prompt_ids: list[int] | None = None) -> Generated:
    details, text = reply["details"], text_of(reply["generated_text"])
    tokens = details["tokens"]
    others = details.get("top_tokens") or [[]] * len(tokens)
    top = [
        logprobs((item["id"], item["logprob"]) for item in [*step, chosen])
        for chosen, step in zip(tokens, others, strict=True)
    ]
    # TGI leaves the stop string in its text.
    ends = [
        text.index(stop) for stop in request.task.stop if stop in text and details["finish_reason"] == "stop_sequence"
    ]
    return Generated(
        token_ids(token["id"] for token in tokens),
        text[: min(ends, default=None)],
        top=[] if request.sampling.temperature else top,  # When it samples, they are taken after temperature and top-p.
        finish="length" if details["finish_reason"] == "length" else "stop",
        prompt_ids=prompt_ids,
    )


class Tgi(Dialect):
    name = "tgi"
    takes_unlisted_adapters = True
    behaviour = ApiBehaviour(logprobs="greedy", stops_at_token_end=True)
    lacks = (*Dialect.lacks, "logit_bias")  # Its API describes it as unused.

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        info = client.optional("/info")
        if not has(info, "model_id", "version"):
            return None
        limits = filter(None, (info.get("max_input_tokens"), info.get("max_total_tokens")))
        return cls(client, info["version"], info["model_id"], min(limits, default=None))

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        text = prompt_text(request, vocabulary)
        reply = self.client.call("/generate", generate_body(request, text, model))
        return read_reply(reply, request, self.tokenise(text, model))

    def tokenise(self, text: str, model: Listed) -> list[int]:
        return token_ids(token["id"] for token in self.client.call("/tokenize", {"inputs": text}))

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        reply = self.client.optional("/chat_tokenize", {"model": "tgi", **chat})
        if reply is None:
            return super().tokenise_chat(chat, model)
        return token_ids(token["id"] for token in reply["tokenize_response"])
