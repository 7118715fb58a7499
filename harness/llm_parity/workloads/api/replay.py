"""The user's own requests, as they are."""

from collections.abc import Iterator
from typing import Any

from llm_parity.records.api import ApiRequest
from llm_parity.workloads.api.material import ApiMaterial, streamed

_LIMITS = {"max_tokens", "max_completion_tokens"}


def requests(material: ApiMaterial) -> Iterator[ApiRequest]:
    for number, prompt in enumerate(material.prompts, 1):
        if prompt.parameters is None:
            continue
        body: dict[str, Any] = {"prompt": prompt.prompt or list(prompt.token_ids or ())}
        body = {"messages": list(prompt.messages), **prompt.chat_options} if prompt.messages else body
        body |= ({} if _LIMITS & prompt.parameters.keys() else {"max_tokens": material.max_tokens}) | prompt.parameters
        yield material.request("replay", f"your request {number}", body)
        if body.get("stream"):  # Only a greedy stream has a whole reply to be compared with.
            whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options", "n")}
            whole |= {"temperature": 0}
            label = f"your request {number}, greedy"
            yield material.request("replay", label, whole, variants=({}, streamed(1)), alone=True)
