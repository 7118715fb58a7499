"""Requests for embedders, rerankers and classifiers."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from llm_parity.errors import InputError
from llm_parity.records.case import Prompt
from llm_parity.records.pooling import PoolingRequest
from llm_parity.records.workload import Workload
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS
from llm_parity.workloads.passages import prose

SCENARIOS = ("standard", "plain", "compiled")
_QUERY = "Why does bread rise?"
_TEXTS = ("Yeast gives off a gas that is caught in the gluten.", "Dough.", "Größe, naïve CAFÉ 東京 17 + 26")
_ALONE = 3
_PAST_THE_LIMIT = 40


@dataclass(frozen=True)
class PoolingMaterial:
    prompts: tuple[Prompt, ...]
    takes_pairs: bool
    count: Callable[[str, str | None], int]
    """Gives the number of tokens of a text, with a query or without."""
    limit: int
    affordable_length: int
    can_truncate: bool

    def request(self, text: str, query: str | None) -> PoolingRequest:
        if self.count(text, query) > self.limit and not self.can_truncate:
            text = self._start_of(text, query, self.limit)
        length = self.count(text, query)
        return PoolingRequest(text=text, query=query, length=min(length, self.limit), is_too_long=length > self.limit)

    def _start_of(self, text: str, query: str | None, length: int) -> str:
        """Return as much as has no more tokens than that."""
        end = bisect.bisect_right(range(1, len(text) + 1), length, key=lambda end: self.count(text[:end], query))
        return text[: max(1, end)]

    def of_length(self, length: int) -> PoolingRequest:
        query = _QUERY if self.takes_pairs else None
        text = self._start_of(prose(2 * length), query, length).strip()
        while self.count(text, query) < self.count(f"{text} a", query) <= length:
            text += " a"
        return self.request(text, query)


def pooling_workload(material: PoolingMaterial, scenario: str) -> Workload:
    mixed = [material.request(text, query).but(part="mixed lengths") for text, query in _texts(material)]
    if scenario != "standard":
        return Workload(requests=(), pooling=tuple(mixed), compiled=scenario == "compiled")
    later = [request.but(part="alone") for request in sorted(mixed, key=lambda request: request.length)[:_ALONE]]
    later.append(material.of_length(min(material.limit, material.affordable_length)).but(part="long"))
    if material.can_truncate and material.limit <= material.affordable_length:
        later.append(material.of_length(material.limit + _PAST_THE_LIMIT).but(part="too long"))
    numbered = (request.but(batch=number) for number, request in enumerate(later, 1))
    return Workload(requests=(), pooling=(*mixed, *numbered))


def _texts(material: PoolingMaterial) -> list[tuple[str, str | None]]:
    """Return each text with its query. Without documents, a reranker's first prompt is the query for the others."""
    if not all(prompt.prompt for prompt in material.prompts):
        raise InputError("This model takes plain texts, and the prompts have chats or token ids. Give texts.")
    texts = [prompt.prompt or "" for prompt in material.prompts]
    documents = [(document, prompt.prompt) for prompt in material.prompts for document in prompt.documents]
    texts = texts or [_QUERY, *_TEXTS, *(prompt.prompt or "" for prompt in DEFAULT_PROMPTS)]
    if not material.takes_pairs:
        return [(text, None) for text in dict.fromkeys([*texts, *(document for document, _ in documents)])]
    return documents or [(text, texts[0] if material.prompts else _QUERY) for text in texts[1:] or _TEXTS]
