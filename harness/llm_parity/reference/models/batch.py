"""Sequences laid end to end, as the reference runs them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llm_parity.records.measurements import Rows
from llm_parity.records.trace import Generated
from llm_parity.records.workload import Workload

MOST_ROWS = 2048  # Bounds the reference's memory, however many prompts there are.


@dataclass(frozen=True)
class Sequence:
    request: int
    tokens: list[int]
    """All that went into the model: the prompt, and each generated token but the last."""
    prompt_length: int


@dataclass(frozen=True)
class Batch:
    sequences: list[Sequence]

    @classmethod
    def of(cls, tokens: list[int]) -> "Batch":
        return cls([Sequence(0, list(tokens), len(tokens))])

    @cached_property
    def starts(self) -> list[int]:
        return np.cumsum([0, *(len(sequence.tokens) for sequence in self.sequences)]).tolist()

    @cached_property
    def rows(self) -> Rows:
        lengths = np.diff(self.starts)
        position = np.concatenate([np.arange(length) for length in lengths])
        prompt_length = np.repeat([sequence.prompt_length for sequence in self.sequences], lengths)
        return Rows.unbatched(
            np.repeat([s.request for s in self.sequences], lengths), position, position >= prompt_length
        )

    @cached_property
    def outputs(self) -> np.ndarray:
        """The rows from which a token was chosen."""
        spans = zip(self.sequences, self.starts, self.starts[1:], strict=False)
        return np.concatenate([np.arange(start + s.prompt_length - 1, end) for s, start, end in spans])


def sequences_of(workload: Workload, completions: list[Generated]) -> list[Sequence]:
    return [
        Sequence(index, [*request.token_ids, *completion.token_ids[:-1]], len(request.token_ids))
        for index, (request, completion) in enumerate(zip(workload.requests, completions, strict=True))
        if completion.token_ids
    ]


def batches_of(sequences: list[Sequence]) -> Iterator[Batch]:
    group: list[Sequence] = []
    size = 0
    for sequence in sequences:
        if group and size + len(sequence.tokens) > MOST_ROWS:
            yield Batch(group)
            group, size = [], 0
        group.append(sequence)
        size += len(sequence.tokens)
    if group:
        yield Batch(group)
