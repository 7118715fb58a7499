"""What judging one request to the API gives."""

from dataclasses import dataclass

from llm_parity.records.api import Reply
from llm_parity.records.finding import Finding


@dataclass(frozen=True)
class Tried:
    what: str
    """In the plural, since the report counts them."""


@dataclass(frozen=True)
class Untried:
    reason: str


Outcome = Finding | Tried | Untried


def quoted(value: object, most: int = 240) -> str:
    text = repr(value)
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def manner(reply: Reply) -> str:
    if not reply.variant.get("stream"):
        return ""
    interval = reply.variant.get("stream_interval")
    return f", streamed {interval} tokens at a time" if interval else ", streamed"
