"""Sequences laid end to end, as the reference runs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from llm_parity.records.images import ImageChat
from llm_parity.records.measurements import Rows
from llm_parity.records.trace import Generated, Tap
from llm_parity.records.workload import Workload

MOST_ROWS = 2048  # Bounds the reference's memory, however many prompts there are.
EarlierRows = Callable[[Tap, torch.Tensor], torch.Tensor]
"""Gives a block's keys or values for all positions, in the shape of the reference's rows that it is shown."""


@dataclass(frozen=True)
class Sequence:
    request: int
    tokens: list[int]
    """All that went into the model: the prompt, and each generated token but the last."""
    prompt_length: int
    first_position: int = 0
    """Above zero for a span: `tokens` are then a part of the request's, and attend to `earlier` too."""
    earlier: EarlierRows | None = None
    chat: ImageChat | None = None
    """Where the prompt has images."""

    @property
    def positions(self) -> range:
        return range(self.first_position, self.first_position + len(self.tokens))

    def span(self, positions: range, earlier: EarlierRows | None) -> "Sequence":
        tokens = self.tokens[positions.start - self.first_position : positions.stop - self.first_position]
        return Sequence(self.request, tokens, self.prompt_length, positions.start, earlier, self.chat)


@dataclass(frozen=True)
class Batch:
    sequences: list[Sequence]

    @classmethod
    def of(cls, tokens: list[int], chat: ImageChat | None = None) -> "Batch":
        return cls([Sequence(0, list(tokens), len(tokens), chat=chat)])

    @cached_property
    def starts(self) -> list[int]:
        return np.cumsum([0, *(len(sequence.tokens) for sequence in self.sequences)]).tolist()

    @cached_property
    def rows(self) -> Rows:
        lengths = np.diff(self.starts)
        position = np.concatenate([sequence.positions for sequence in self.sequences])
        prompt_length = np.repeat([sequence.prompt_length for sequence in self.sequences], lengths)
        return Rows.unbatched(
            np.repeat([s.request for s in self.sequences], lengths), position, position >= prompt_length
        )

    @cached_property
    def outputs(self) -> np.ndarray:
        """The rows from which a token was chosen."""
        prompt_lengths = np.repeat([sequence.prompt_length for sequence in self.sequences], np.diff(self.starts))
        return np.flatnonzero(self.rows.position >= prompt_lengths - 1)


def sequences_of(workload: Workload, completions: list[Generated]) -> list[Sequence]:
    return [
        Sequence(index, [*request.token_ids, *completion.token_ids[:-1]], len(request.token_ids), chat=request.chat)
        for index, (request, completion) in enumerate(zip(workload.requests, completions, strict=True))
        if completion.token_ids
    ]


def batches_of(sequences: list[Sequence]) -> Iterator[Batch]:
    group: list[Sequence] = []
    size = 0
    for sequence in sequences:
        if group and (size + len(sequence.tokens) > MOST_ROWS or bool(sequence.chat) != bool(group[0].chat)):
            yield Batch(group)
            group, size = [], 0
        group.append(sequence)
        size += len(sequence.tokens)
    if group:
        yield Batch(group)
