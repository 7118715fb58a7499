"""Requests with images, for the scenario of that name and for `standard`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from llm_parity.records.images import ImageChat, image_part
from llm_parity.records.workload import Generate, Request, Tokens
from llm_parity.workloads.pictures import default_images

_QUESTION = "What is in this picture?"
_INTRODUCTION = (
    "Look closely at the colours, the edges and the small squares of the picture that comes after this line."
)
_AROUND_PLACEHOLDERS = 8
"""Tokens that an engine may count as a part of the image."""
Messages = tuple[dict[str, Any], ...]


class Processor(Protocol):
    def chat(self, messages: Messages) -> ImageChat: ...

    def token_ids(self, chat: ImageChat) -> tuple[int, ...]: ...

    def placeholder_span(self, token_ids: tuple[int, ...]) -> range: ...


@dataclass(frozen=True)
class ImageMaterial:
    processor: Processor
    own: tuple[Messages, ...]
    """The user's chats with images."""
    adapter: int | None
    takes_two: bool
    has_scheduler: bool

    def _request(self, messages: Messages, max_tokens: int) -> Request:
        chat = self.processor.chat(messages)
        tokens = Tokens(token_ids=self.processor.token_ids(chat), chat=chat)
        return Request(input=tokens, task=Generate(max_tokens=max_tokens), adapter=self.adapter)

    def users_requests(self, max_tokens: int) -> list[Request]:
        return [self._request(messages, max_tokens) for messages in self.own]

    def default_requests(self, max_tokens: int) -> Iterator[Request]:
        def about(*content: str, batch: int) -> Request:
            urls = default_images()
            parts = [image_part(urls[item]) if item in urls else {"type": "text", "text": item} for item in content]
            return self._request(({"role": "user", "content": parts},), max_tokens).with_schedule(batch=batch)

        yield about("wide", _QUESTION, batch=0)
        yield about("turned", "Which way is up?", batch=0)
        yield about("another", _QUESTION, batch=1)  # With the first one's tokens, while that is in every cache.
        if self.takes_two:
            yield about("transparent", "grey", "How do they differ?", batch=2)
        else:
            yield from (about(name, "Describe it.", batch=2) for name in ("transparent", "grey"))
        tiled = about(_INTRODUCTION, "tiled", _QUESTION, batch=3)
        # The first step ends within the image. An engine that keeps an image whole has room for it in the second.
        span = self.processor.placeholder_span(tiled.token_ids)
        step = max(len(span) + _AROUND_PLACEHOLDERS, span.start + len(span) // 2)
        yield tiled.with_schedule(step_tokens=step) if self.has_scheduler and step < span.stop else tiled
