"""A model's own forward over some sequences, which stops before each layer until that has its weights."""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch
from greenlet import GreenletExit, getcurrent, greenlet

from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.image_inputs import decoder_arguments
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped

_MOST_PADDED_ROWS = 1024
_MOST_PADDING = 0.15
_ROWS_PER_BATCH = 48  # A padded batch of its own reads every weight again, which costs as much as this many rows.


class _EarlierPositions:
    """Stands in for a KV cache, so that a model makes its masks and angles for a span. It holds no rows."""

    is_compileable = False

    def __init__(self, count: int) -> None:
        self._count = count

    def get_seq_length(self, *args: Any, **options: Any) -> int:
        return self._count

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer: int) -> tuple[int, int]:
        return self._count + query_length, 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **options: Any) -> tuple[Any, Any]:
        return keys, values


class PaddedBatch:
    """Sequences of about one length. They are padded at the end, which no row of a causal model can see."""

    def __init__(self, batch: Batch, members: list[int], device: torch.device) -> None:
        tokens = [batch.sequences[at].tokens for at in members]
        self._lengths = list(map(len, tokens))
        length = max(self._lengths)
        self.tokens = torch.tensor([ids + ids[-1:] * (length - len(ids)) for ids in tokens], device=device)
        self.rows = np.concatenate([np.arange(batch.starts[at], batch.starts[at + 1]) for at in members])
        """Where its real rows are in the batch."""
        self.real = (torch.arange(length) < torch.tensor(self._lengths)[:, None]).to(device)
        first = batch.sequences[members[0]]
        self.first_position, self.earlier, self.chat = first.first_position, first.earlier, first.chat
        self.inputs: dict[str, Any] = {"input_ids": self.tokens, "use_cache": False}
        """The arguments of the model's forward."""
        if first.first_position:
            self.inputs["position_ids"] = torch.tensor([first.positions], device=device)
            self.inputs["past_key_values"] = _EarlierPositions(first.first_position)

    def holds(self, values: torch.Tensor) -> bool:
        """Return whether these are rows of the padded batch, by sequence or laid end to end."""
        return values.ndim > 1 and (values.shape[:2] == self.real.shape or len(values) == self.real.numel())

    def _grid(self, values: torch.Tensor) -> torch.Tensor:
        return values if values.shape[:2] == self.real.shape else values.unflatten(0, self.real.shape)

    def take(self, values: torch.Tensor) -> torch.Tensor:
        """Return a copy of the real rows. Slices are several times quicker than the mask."""
        return torch.cat([rows[:length] for rows, length in zip(self._grid(values), self._lengths, strict=True)])

    def put(self, values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Write rows over the real ones, in place."""
        grid = self._grid(values)
        rows = rows.view(-1, *grid.shape[2:])
        for sequence, sequence_rows in zip(grid, rows.split(self._lengths), strict=True):
            sequence[: len(sequence_rows)] = sequence_rows
        return values


def padded_batches_of(batch: Batch, device: torch.device, together: bool) -> list[PaddedBatch]:
    """Group the sequences, the shortest first. Unless `together`, each has a batch of its own.

    So have spans, and sequences with images.
    """
    groups: list[list[int]] = []
    lengths = [len(sequence.tokens) for sequence in batch.sequences]
    spans = [at for at, sequence in enumerate(batch.sequences) if sequence.first_position or sequence.chat]
    for at in sorted(sorted({*range(len(lengths))} - {*spans}), key=lengths.__getitem__):
        group = [*groups[-1], at] if groups and together else []
        worthwhile = (1 + _MOST_PADDING) * sum(lengths[member] for member in group) + _ROWS_PER_BATCH
        if group and len(group) * lengths[at] <= min(_MOST_PADDED_ROWS, worthwhile):
            groups[-1] = group
        else:
            groups.append([at])
    return [PaddedBatch(batch, members, device) for members in (*groups, *([at] for at in spans))]


class Pass(greenlet):
    """`switch` runs it up to its next layer, and gives that layer's number. At its end that gives None."""

    def __init__(self, side: LayerwiseModel, padded: PaddedBatch, is_fed: bool, rounds: Container[str] = ()) -> None:
        super().__init__()
        self.side, self.padded = side, padded
        self.is_fed = is_fed
        """It gets the engine's rows in place of its own."""
        self.rounds = rounds
        """The projections and KV caches at which even the FP32 reference rounds as the engine does."""
        self.output: Any = None
        """The decoder's."""

    def run(self) -> None:
        side, padded = self.side, self.padded
        with contextlib.suppress(GreenletExit):
            if padded.chat:
                side.module(side.layout.decoder)(**decoder_arguments(side, padded.chat, padded.tokens))
            else:
                side.model(**padded.inputs)

    @property
    def hidden(self) -> torch.Tensor:
        return self.padded.take(first_tensor(self.output))


def current_pass() -> Pass:
    forward_pass = getcurrent()
    assert isinstance(forward_pass, Pass)
    return forward_pass


@contextlib.contextmanager
def pausing(side: LayerwiseModel) -> Iterator[None]:
    """Make passes wait before each layer, and end with the decoder: the head is run later, on the rows that need it."""

    def wait(index: int) -> Callable[..., Any]:
        def layer(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            current_pass().parent.switch(index)
            return forward(*args, **options)

        return layer

    def end(forward: Callable[..., Any], *args: Any, **options: Any) -> None:
        current_pass().output = forward(*args, **options)
        raise GreenletExit

    with contextlib.ExitStack() as stack:
        for index in range(side.layout.depth):
            stack.enter_context(wrapped(side.module(side.layout.layer(index)), wait(index)))
        stack.enter_context(wrapped(side.module(side.layout.decoder), end))
        yield


def logits_from(done: Pass, hidden: torch.Tensor) -> torch.Tensor:
    """Return all that the model does after its decoder, to any rows."""
    side = done.side
    output = with_first_tensor(done.output, hidden.to(side.device, side.dtype)[None])
    with wrapped(side.module(side.layout.decoder), lambda *args, **options: output):
        return side.model(input_ids=done.padded.tokens[:1, :1].expand(1, len(hidden)), use_cache=False).logits[0]
