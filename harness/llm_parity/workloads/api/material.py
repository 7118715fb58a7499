"""What requests to the API are made from."""

from dataclasses import dataclass
from typing import Any, Protocol

from llm_parity.errors import InputError
from llm_parity.records.api import ApiRequest, Message, chat_in
from llm_parity.records.case import Prompt


class Writer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...
    @property
    def ends(self) -> list[int]: ...
    def encode(self, text: str, special: bool = True) -> list[int]: ...
    def encode_chat(self, messages: list[dict[str, Any]], **options: Any) -> list[int]: ...
    def written(self, chat: dict[str, Any], message: Message) -> list[int]: ...
    def ended(self, text: str) -> list[int]: ...


def streamed(interval: int) -> dict[str, Any]:
    """Return the change that streams a request, with so many tokens in a chunk where the server allows that."""
    return {"stream": True} | ({"stream_interval": interval} if interval > 1 else {})


def asking(question: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}]}


@dataclass(frozen=True)
class ApiMaterial:
    tokenizer: Writer
    prompts: tuple[Prompt, ...]
    """The user's."""
    max_tokens: int
    context: int
    adapter: int | None
    can_force: bool

    def request(self, feature: Any, label: str, body: dict[str, Any], **fields: Any) -> ApiRequest:
        """Return a request with the case's adapter. One that does not fit the context is left out."""
        request = ApiRequest(feature=feature, label=label, body=body, adapter=self.adapter, **fields)
        if request.left_out or feature == "replay":
            return request
        try:
            room = self.context - self.prompt_length(body)
        except InputError:
            return request.but(left_out="the chat template refuses the chat")
        if room < max(map(len, request.forced), default=1):
            return request.but(left_out=f"the request does not fit the context of {self.context:,} tokens")
        return request.but(body=body | {"max_tokens": min(body["max_tokens"], room)})

    def prompt_length(self, body: dict[str, Any]) -> int:
        if "messages" in body:
            return len(self.tokenizer.encode_chat(**chat_in(body)))
        return len(self.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"])
