"""What an engine is asked to do: requests, and the conditions that they run under."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from llm_parity.records.api import ApiRequest
from llm_parity.records.base import Record, stored_only_if_set
from llm_parity.records.images import ImageChat
from llm_parity.records.pooling import PoolingRequest


class Tokens(Record):
    """A prompt that is tokenised already."""

    token_ids: tuple[int, ...]
    chat: ImageChat | None = stored_only_if_set(None)
    """For a prompt with images. The engine gets this, and ought to make those tokens of it."""


class Sampling(Record):
    """How the next token is drawn. The defaults are greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = stored_only_if_set(None)
    """It applies after the temperature, and before top-p."""
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return not self.temperature

    @property
    def parameters(self) -> dict[str, Any]:
        """The fields by their names in engines' APIs. One that is switched off by None is left out."""
        return self.model_dump(exclude_none=True)


class Generate(Record):
    """The task of continuing a prompt."""

    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    stop_at_eos: bool = False
    prompt_logprobs: bool = False


class Schedule(Record):
    """When a request reaches the engine, and what happens around it."""

    batch: int = 0
    """Requests with the same number are sent together; lower numbers go first."""
    arrives_at: int = stored_only_if_set(0)
    """How many steps the engine has taken on its batch by then."""
    aborted: bool = stored_only_if_set(False)
    """The engine is asked for more than `max_tokens`, and is told to drop the request once it has given those."""
    turn: int = stored_only_if_set(0)
    """How many of the engine's own replies its prompt holds."""
    in_place: bool = stored_only_if_set(False)
    """Its adapter is written over the last such one's files, and loaded again under the same name and number."""
    step_tokens: int | None = stored_only_if_set(None)
    """Each step of its batch has only so many tokens left, as when other requests take the rest."""
    beside_adapters: bool = stored_only_if_set(False)
    """Requests for the server's other adapters go with it. Those are not judged."""


class Request(Record):
    """One request to the engine. It is stored as one flat object, like the body of an API request."""

    input: Tokens
    task: Generate
    adapter: int | None = None
    """Which of the case's adapters, or None for the base model."""
    schedule: Schedule = Schedule()
    part: str | None = stored_only_if_set(None)
    """What it is there for, in a workload that has several parts."""

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.input.token_ids

    @property
    def chat(self) -> ImageChat | None:
        return self.input.chat

    @property
    def max_tokens(self) -> int:
        return self.task.max_tokens

    @property
    def sampling(self) -> Sampling:
        return self.task.sampling

    def with_prompt(self, token_ids: Iterable[int]) -> Self:
        return self.but(input=self.input.but(token_ids=tuple(token_ids)))

    def with_task(self, **changes: Any) -> Self:
        return self.but(task=self.task.but(**changes))

    def with_schedule(self, **changes: Any) -> Self:
        return self.but(schedule=self.schedule.but(**changes))

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "input" in fields:
            return fields
        # Each part takes its own fields, and ignores the others.
        task = {**fields, "sampling": fields}
        return {**fields, "input": fields, "task": task, "schedule": fields}

    @model_serializer(mode="wrap")
    def _to_flat(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        parts = serialize(self)
        sampling = parts["task"].pop("sampling")
        flat = {**parts["input"], **parts["task"], "adapter": parts["adapter"], **parts["schedule"], **sampling}
        return flat | ({"part": self.part} if self.part else {})


class Workload(Record):
    requests: tuple[Request, ...]
    warm_cache: bool = False
    """The prefix cache is kept from one batch to the next."""
    chunk_tokens: int | None = None
    compiled: bool = False
    one_adapter_name: bool = False
    """Each adapter takes the place of the last, under the same name."""
    adapter_slots: int | None = None
    """How many adapters the engine holds at once. By default, as many as the requests use."""
    cache_tokens: int | None = stored_only_if_set(None)
    """Only so much of the KV cache is left free."""
    speculative: bool = stored_only_if_set(False)
    reloaded: bool = stored_only_if_set(False)
    """The engine starts on other weights, runs the requests, and only then gets the model's."""
    api: tuple[ApiRequest, ...] = stored_only_if_set(())
    """For a server, after the other requests."""
    pooling: tuple[PoolingRequest, ...] = stored_only_if_set(())
    """In place of `requests`, for a model that does not generate."""

    def batches(self) -> list[list[int]]:
        """Return request indexes, batch by batch."""
        batches = [request.schedule.batch for request in self.requests] or [request.batch for request in self.pooling]
        return [[index for index, batch in enumerate(batches) if batch == number] for number in sorted({*batches})]

    def beside_other_adapters(self) -> list[int]:
        """Return the requests that are sent together with one for another adapter, or for the base."""
        return [
            index
            for batch in self.batches()
            if len({self.requests[at].adapter for at in batch}) > 1
            or any(self.requests[at].schedule.beside_adapters for at in batch)
            for index in batch
        ]

    def parts_of(self, requests: Iterable[int]) -> list[str]:
        """Return the parts that these requests belong to, in the workload's order."""
        every = self.requests or self.pooling
        return list(dict.fromkeys(filter(None, (every[index].part for index in sorted(requests)))))

    @property
    def parts(self) -> list[str]:
        return self.parts_of(range(len(self.lengths)))

    @property
    def lengths(self) -> list[int]:
        """Each request's, with the tokens that it may generate."""
        generating = [len(request.token_ids) + request.max_tokens for request in self.requests]
        return generating or [request.length for request in self.pooling]

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    def with_images(self) -> list[int]:
        return [index for index, request in enumerate(self.requests) if request.chat]

    @property
    def adapters(self) -> list[int]:
        return sorted({request.adapter for request in self.requests if request.adapter is not None})


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
