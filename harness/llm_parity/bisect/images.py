"""Shrinks the prompts that have images. Their tokens are never cut: the processor makes them anew."""

from collections.abc import Callable, Iterator
from typing import Any

from llm_parity.records.images import image_part
from llm_parity.records.workload import Request, Tokens
from llm_parity.reference.images import ReferenceProcessor
from llm_parity.system import pictures

Part = dict[str, Any]
_LEAST_SIDE = 32


def smaller_prompts(request: Request, processor: ReferenceProcessor) -> Iterator[tuple[str, Request]]:
    """Yield the request with each image left out, with its images at half their size, and with one word of text."""
    chat = request.chat
    assert chat is not None

    def changed(change: Callable[[Part], Part | None]) -> Request:
        messages = tuple(
            said | {"content": list(filter(None, map(change, said["content"])))}
            if isinstance(said.get("content"), list)
            else said
            for said in chat.messages
        )
        smaller = processor.chat(messages)
        return request.but(input=Tokens(token_ids=processor.token_ids(smaller), chat=smaller))

    def without(url: str) -> Request:
        return changed(lambda part: None if part == image_part(url) else part)

    for number, url in enumerate(chat.images if len({*chat.images}) > 1 else ()):
        yield f"without image {number}", without(url)
    side = max(max(pictures.opened(url).size) for url in chat.images) // 2
    if side >= _LEAST_SIDE:
        yield f"images of at most {side} pixels a side", changed(lambda part: _scaled(part, side))
    yield "one word of text", changed(_first_word)


def _scaled(part: Part, side: int) -> Part:
    return image_part(pictures.scaled(part["image_url"]["url"], side)) if "image_url" in part else part


def _first_word(part: Part) -> Part:
    return part | {"text": part["text"].split(" ")[0]} if "text" in part else part
