"""SGLang, by its native API."""

from typing import Any, Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client
from llm_parity.engines.servers.dialect import Dialect, Listed, has, logprobs, text_of, token_ids
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request

_SWITCHED_OFF: dict[str, Any] = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}


class Sglang(Dialect):
    name = "sglang"
    takes_token_ids = True
    takes_unlisted_adapters = True
    behaviour = ApiBehaviour(logprobs="greedy")

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        for prefix in ("/", "/get_"):  # Newer releases drop the prefix.
            info = client.optional(f"{prefix}model_info")
            if has(info, "model_path", "is_generation"):
                return cls(client, (client.optional(f"{prefix}server_info") or {}).get("version"), info["model_path"])
        return None

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        task = {"max_new_tokens": request.max_tokens, "ignore_eos": not request.task.stop_at_eos}
        sampling = _SWITCHED_OFF | request.sampling.parameters | task | {"stop": list(request.task.stop)}
        del sampling["seed"]  # It takes one only in its deterministic mode.
        body: dict[str, Any] = {"input_ids": list(request.token_ids), "sampling_params": sampling}
        body |= {"return_logprob": True, "top_logprobs_num": 5}
        reply = self.client.call("/generate", body | ({"lora_path": model.name} if model.is_adapter else {}))
        meta = reply["meta_info"]
        top = [logprobs((token, value) for value, token, _ in step) for step in meta.get("output_top_logprobs") or []]
        return Generated(
            token_ids(token for _, token, _ in meta["output_token_logprobs"]),
            text_of(reply["text"]),
            top=[] if request.sampling.temperature else top,  # When it samples, they are taken after the temperature.
            finish=(meta.get("finish_reason") or {}).get("type"),
        )

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        body = {"text": text, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "logprob_start_len": 0}
        return token_ids(item[1] for item in self.client.call("/generate", body)["meta_info"]["input_token_logprobs"])
