"""What scenarios are made from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

from llm_parity.records.workload import Generate, Request, Sampling, Tokens
from llm_parity.workloads.api.material import ApiMaterial
from llm_parity.workloads.images import ImageMaterial

Ids = tuple[int, ...]
Ability = Literal[
    "scheduler",
    "concurrency",
    "base-requests",
    "other-adapters",
    "token-ids",
    "known-context",
    "api",
    "forced-replies",
    "images",
    "two-images",
    "truncation",
]
"""An engine's steps can be set and watched; it takes several requests at once; it serves the base beside an adapter;
it has adapters that the case does not; it takes and gives token ids; the longest sequence that it takes is known;
it has OpenAI's routes; it can be made to decode given tokens for those; it takes an image, or two in a prompt;
it can be asked to cut a text to the limit."""
CACHE_BLOCK = 128  # The largest cache block, and a multiple of the others.
STOP_STRINGS = ((".", "\n"), ("he", "is", "r"), (" ",))  # Some end a token, and some lie within one.
_PAST_A_LENGTH = 256  # Enough rows that depend on the length.
LEAST_PAST_A_LENGTH = 16
_SAMPLED_PER_GREEDY = 4


@dataclass(frozen=True)
class Material:
    """What scenarios are made from, already tokenised."""

    prompts: list[Ids]
    chats: list[Ids]
    filler: Ids
    max_tokens: int
    adapter: int | None
    context: int
    prose: Callable[[int], Ids]
    """Gives so many tokens of text that does not repeat."""
    named_lengths: tuple[int, ...] = ()
    """Those past which the model computes otherwise: a window, an attention chunk, an original context."""
    affordable_length: int = 0
    """The longest prompt that is worth its time and disk where nobody asked for a long one."""
    default_prompts: tuple[Ids, ...] = ()
    default_chats: tuple[Ids, ...] = ()
    rare_tokens: Ids = ()
    adapter_count: int = 0
    """How many the user gave."""
    abilities: frozenset[Ability] = frozenset()
    api: ApiMaterial | None = None
    images: ImageMaterial | None = None
    needs_images: bool = False
    """The model is not meant for text alone."""

    def request(self, token_ids: Ids, **task: Any) -> Request:
        """Return a request with the case's adapter. `task` has the fields of `Generate` that are not the usual."""
        generate = Generate(max_tokens=self.max_tokens).but(**task)
        return Request(input=Tokens(token_ids=token_ids), task=generate, adapter=self.adapter)

    def fill(self, length: int, spare: int = 0, start: int = 0) -> Ids:
        length = max(1, min(length, self.context - self.max_tokens - spare))
        return tuple(islice(cycle(self.filler), start, start + length))

    def unlike(self, lengths: list[int]) -> list[Ids]:
        """Return prompts of these lengths.

        No two begin with the same token, so that none gets another's rows from the prefix cache.
        """
        starts = cycle(map(self.filler.index, dict.fromkeys(self.filler)))
        return [self.fill(length, start=start) for length, start in zip(lengths, starts, strict=False)]

    def short(self, count: int) -> list[Ids]:
        """Return the first prompts, without the longest if there are others."""
        longest = max(self.prompts, key=len)
        return list(islice(cycle([ids for ids in self.prompts if ids != longest] or self.prompts), count))

    def side_by_side(self, prompts: list[Ids]) -> list[Request]:
        """Return requests that put a server's base and adapters into one batch, in both orders."""
        adapters: list[int | None] = [] if self.adapter is None else list(range(max(1, self.adapter_count)))
        adapters = [None, *adapters] if "base-requests" in self.abilities or not adapters else adapters
        beside = "other-adapters" in self.abilities
        return [
            self.request(ids).but(adapter=adapter).with_schedule(batch=number, beside_adapters=beside and not at)
            for number, order in enumerate((adapters, adapters[::-1]))
            for at, (adapter, ids) in enumerate(zip(order, cycle(prompts[number:] or prompts)))
        ]

    def past_named_lengths(self, most: int) -> int | None:
        """Return the length of a prompt that goes past all named lengths that it can, within `most` tokens."""
        room = min(most, self.context - self.max_tokens)
        within = [length for length in self.named_lengths if length + LEAST_PAST_A_LENGTH <= room]
        return min(max(within) + _PAST_A_LENGTH, room) if within else None

    def sampled(self, prompts: Iterable[Ids], **task: Any) -> list[Request]:
        return [
            self.request(ids, sampling=Sampling(temperature=0.8, top_p=0.95, seed=seed), **task)
            for seed, ids in enumerate(prompts)
        ]

    def sampled_among_greedy(self, prompts: Iterable[Ids], **task: Any) -> list[Request]:
        """Return sampled requests with greedy ones among them, so that one which gets a neighbour's settings shows."""
        requests = []
        for number, request in enumerate(self.sampled(prompts, **task)):
            requests.append(request)
            if number % _SAMPLED_PER_GREEDY == 0:
                requests.append(self.request(request.token_ids, **task))
        return requests
