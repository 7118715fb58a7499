"""SGLang, by its native API."""

from typing import Any, Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import (
    SGLANG_CONVENTIONS,
    Chat,
    Dialect,
    Listed,
    Routing,
    has,
    logprobs,
    text_of,
    token_ids,
)
from llm_parity.records.api import ApiRequest, SamplerDesign
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request

_SWITCHED_OFF: dict[str, Any] = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
_TOP_LOGPROBS = 20


class Sglang(Dialect):
    name = "sglang"
    takes_token_ids = True
    takes_unlisted_adapters = True
    behaviour = ApiBehaviour(logprobs="greedy")
    sampler = SamplerDesign((SGLANG_CONVENTIONS,), has_extras=True)
    lacks_in_completions = may_lack = ()

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        for prefix in ("/", "/get_"):  # Newer releases drop the prefix.
            info = client.optional(f"{prefix}model_info")
            if has(info, "model_path", "is_generation"):
                server = client.optional(f"{prefix}server_info") or {}
                return cls(client, server.get("version"), info["model_path"], server.get("max_req_input_len"))
        return None

    def complete_as(self, request: Request, model: Listed, vocabulary: Vocabulary, routing: Routing) -> Generated:
        task = {"max_new_tokens": request.max_tokens, "ignore_eos": not request.task.stop_at_eos}
        sampling = _SWITCHED_OFF | request.sampling.parameters | task | {"stop": list(request.task.stop)}
        del sampling["seed"]  # A seed would switch the whole batch to another sampling kernel.
        body: dict[str, Any] = {"input_ids": list(request.token_ids), "sampling_params": sampling}
        body |= {"rid": routing.request_id, "cache_salt": routing.salt}
        body |= {"return_logprob": True, "top_logprobs_num": _TOP_LOGPROBS}
        reply = self.client.call("/generate", body | ({"lora_path": model.name} if model.is_adapter else {}))
        meta = reply["meta_info"]
        top = [logprobs((token, value) for value, token, _ in step) for step in meta.get("output_top_logprobs") or []]
        return Generated(
            token_ids(token for _, token, _ in meta["output_token_logprobs"]),
            text_of(reply["text"]),
            top=[] if request.sampling.temperature else top,  # When it samples, they are taken after the temperature.
            finish=(meta.get("finish_reason") or {}).get("type"),
            cached_tokens=None if meta.get("cached_tokens") is None else int(meta["cached_tokens"]),
        )

    def api_body(self, request: ApiRequest, body: dict[str, Any], name: str) -> dict[str, Any]:
        body = super().api_body(request, body, name)
        if body.get("top_k") == 0 and request.feature != "replay":
            body["top_k"] = -1
        shown = "return_output_ids_in_sglext" if request.is_chat and body.get("stream") else "return_token_ids"
        return {"cache_salt": name} | body | {shown: True} | ({"rid": name} if body.get("n", 1) == 1 else {})

    def needs_logprobs(self, request: ApiRequest, body: dict[str, Any]) -> bool:
        return False  # They name tokens by their text, and come after the temperature.

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        body = {"text": text, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "logprob_start_len": 0}
        reply = self.client.call("/generate", body | {"return_prompt_token_ids": True})
        if "prompt_token_ids" in reply:
            return token_ids(reply["prompt_token_ids"])
        # An older release shows them only beside their log-probabilities, where its vocabulary's last id reads as 0.
        ids = token_ids(item[1] for item in reply["meta_info"]["input_token_logprobs"])
        return len(ids) if 0 in ids else ids

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        try:
            return token_ids(self.client.call("/tokenize", {"model": model.name, **chat})["tokens"])
        except Refused:  # Older releases take no chat there.
            return super().tokenise_chat(chat, model)
