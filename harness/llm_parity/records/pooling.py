"""Requests to a model that gives one vector or score for each text, and their answers."""

from dataclasses import dataclass
from typing import Literal

from llm_parity.records.base import Record, stored_only_if_set

Task = Literal["generate", "embed", "score", "classify"]
"""A reranker's is `score`."""
POOLING = "pooling"
"""The check of such a model's outputs. Also the name of all that follows its last hidden state."""
POOLING_CHECKS = ("checkpoint", "text", "scenario", POOLING, "layers", "weights")


class PoolingRequest(Record):
    text: str
    query: str | None = stored_only_if_set(None)
    """A reranker scores the text against it."""
    length: int
    """About how many tokens the model gets."""
    is_too_long: bool = stored_only_if_set(False)
    """The engine is asked to cut it to the limit, as sentence-transformers does unasked."""
    batch: int = 0
    part: str = ""


@dataclass(frozen=True)
class Pooled:
    values: list[float]
    token_ids: list[int] | int | None = None
    """What the engine made of the text, or the number of tokens where a server gives no more."""
