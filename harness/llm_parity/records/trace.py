"""What an engine did. Large tensors lie on disk, and are read when they are needed."""

from __future__ import annotations

import json
import mmap
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from llm_parity.records.workload import Sampling

if TYPE_CHECKING:
    import torch

LOGITS = "logits"
Operand = Literal["queries", "keys", "values"]
"""What an attention block gives its kernel: after any norm and RoPE, and before the KV cache."""
OPERANDS: tuple[Operand, ...] = get_args(Operand)
Steps = list[list[tuple[int, int, int]]]
"""What each step computed: request, first position and number of rows."""
Slot = tuple[int, bool]
"""A request's place in the batch of one step, and whether that is the last place."""
_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Tap:
    """A point in the model at which rows are recorded."""

    module: str
    """By its name in transformers."""
    part: Literal["output", "input", "stream", "shared-keys", "choice", "positions", "token_type_ids"] | Operand = (
        "output"
    )
    """`stream` is the residual stream as the module receives it. `shared-keys` are the rotated keys that all heads of
    latent attention share. A router's `output` is its logits, and its `choice` the numbers of each row's experts.
    `positions` and `token_type_ids` are those arguments of the whole model."""

    @property
    def key(self) -> str:
        return f"{self.module}:{self.part}"


POSITIONS, TOKEN_TYPES = Tap("", "positions"), Tap("", "token_type_ids")


@dataclass(frozen=True)
class Piece:
    """A generated token, from a server that names tokens by their text."""

    text: str
    logprob: float | None
    """None where the reply does not tell which value is this token's."""
    top: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Generated:
    """What an engine answers to the task `Generate`."""

    token_ids: list[int]
    text: str | None = None
    top: list[dict[int, float]] = field(default_factory=list)
    """The log-probabilities that the engine's API gave at each step; empty where it gives none."""
    finish: str | None = None
    cached_tokens: int | None = None
    prompt_logprobs: list[float] = field(default_factory=list)
    """Of each prompt token but the first."""
    prompt_ids: list[int] | None = None
    """What a server made of the prompt, where it takes text only."""
    ids_from_text: bool = False
    """The engine gave no ids. Measuring recovers them from `text` and `pieces`."""
    pieces: list[Piece] = field(default_factory=list)
    preemptions: int = 0
    in_flight: int = 0
    """How many requests a server had from us as this one was sent, with itself."""


Output = Generated
"""What an engine answers to a request. Each kind of task has a variant."""


@dataclass(frozen=True)
class Reload:
    """What became of the engine's tensors when it was given other weights."""

    changed: int = 0
    unchanged: tuple[str, ...] = ()
    """It computes with them as it did before."""
    unpacked: tuple[str, ...] = ()
    """Those of them whose parameter did change, so that its kernel must have a copy."""


@dataclass(frozen=True)
class ApiBehaviour:
    """What a healthy engine of this kind does with a request."""

    logprobs: Literal["always", "greedy", "never"] = "always"
    """When it gives the model's own log-probabilities."""
    runs_past_eos: bool = False
    """It goes on past a stop token where a request says so."""
    stops_at_token_end: bool = False
    """It sees a stop string only where that ends a token."""
    drops_stop_logprobs: bool = False
    """At a stop string, it takes as many log-probabilities off the end as that string has tokens."""

    def gives_logprobs(self, sampling: Sampling) -> bool:
        return self.logprobs == "always" or (self.logprobs == "greedy" and sampling.is_greedy)


class RankTrace:
    """One rank's rows, keyed by request, position and step.

    The folder has `index.json`, and for each tap a file of raw rows in the order of the index.
    """

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.folder = folder
        self.rank: int = index["rank"]
        self.problem: str | None = index["problem"]
        self.sums_in_16_bits = bool(index.get("sums_in_16_bits"))
        """Its attention adds each weighted value to a sum in float16, as llama.cpp's flash attention does."""
        self.rows = np.array(index["rows"], dtype=np.int64).reshape(-1, 4)
        """Request, position, step and token id."""
        self.logit_rows = np.array(index["logit_rows"], dtype=np.int64).reshape(-1, 2)
        """Request and position."""
        self.logit_steps: list[int] | None = index.get("logit_steps")
        """The step of each of those. Captures before version 3 do not say."""
        if self.logit_steps and len(self.logit_steps) != len(self.logit_rows):
            raise ValueError("its index has a step for some logits only")
        self.steps: Steps = [[(int(a), int(b), int(c)) for a, b, c in step] for step in index["steps"]]
        self.taps = {key: tap for key, tap in index["taps"].items() if self._is_whole(key, tap)}

    @cached_property
    def slots(self) -> dict[tuple[int, int], Slot]:
        """By step and request."""
        return {
            (number, request): (place, place == len(step) - 1)
            for number, step in enumerate(self.steps)
            for place, (request, _, _) in enumerate(step)
        }

    @cached_property
    def logit_places(self) -> dict[tuple[int, int], int]:
        """The row of the logits for each request and position. Where one came twice, the last counts."""
        return {(request, position): row for row, (request, position) in enumerate(self.logit_rows.tolist())}

    def _is_whole(self, key: str, tap: dict[str, Any]) -> bool:
        """Return whether a tap's file has all its rows.

        A capture may come from anywhere, so its index is not taken at its word.
        """
        path = self.folder / Path(tap["file"]).name
        if path.name != tap["file"] or tap["dtype"] not in _BYTES or not path.is_file():
            return False
        count = len(self.logit_rows if key == LOGITS or tap.get("of_logit_rows") else self.rows)
        return 0 < path.stat().st_size == count * int(tap["width"]) * _BYTES[tap["dtype"]]

    @cached_property
    def _logit_row_of_each(self) -> np.ndarray:
        return np.array([self.logit_places.get((request, at), -1) for request, at in self.rows[:, :2].tolist()])

    def holds(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Return which of these rows a tap has. After its last attention, llama.cpp keeps those that get logits."""
        has_all = key == LOGITS or not self.taps[key].get("of_logit_rows")
        return np.ones(len(rows), bool) if has_all else self._logit_row_of_each[rows] >= 0

    def read(self, key: str, rows: np.ndarray) -> torch.Tensor:
        """A row that the tap does not hold is another one's."""
        import torch

        tap = self.taps[key]
        if key != LOGITS and tap.get("of_logit_rows"):
            rows = self._logit_row_of_each[rows]
        dtype = getattr(torch, tap["dtype"])
        with open(self.folder / tap["file"], "rb") as file:  # np.memmap takes longer to open it than to read it.
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        stored = np.frombuffer(pages, np.uint8).reshape(-1, tap["width"] * dtype.itemsize)
        return torch.from_numpy(stored.take(rows, axis=0)).view(dtype)


def ranks_in(folder: Path) -> list[RankTrace]:
    return sorted((RankTrace(path.parent) for path in folder.glob("rank*/index.json")), key=lambda rank: rank.rank)


@dataclass(frozen=True)
class Trace:
    completions: list[Generated]
    ranks: list[RankTrace] = field(default_factory=list)

    @property
    def tokens(self) -> list[list[int]]:
        return [completion.token_ids for completion in self.completions]

    def recorded(self, taps: Iterable[Tap]) -> list[Tap]:
        """Return those of these taps whose rows every rank has."""
        return [tap for tap in taps if all(tap.key in rank.taps for rank in self.ranks)]


@dataclass(frozen=True)
class TextQuery:
    texts: list[str]
    chats: list[list[dict[str, Any]]]
    stop_candidates: list[int]
    chat_options: list[dict[str, Any]] = field(default_factory=list)
    """For each chat, its tools and its arguments for the template."""

    @property
    def whole_chats(self) -> list[dict[str, Any]]:
        """As the body of a request has them."""
        options = self.chat_options or [{}] * len(self.chats)
        return [{"messages": chat, **extra} for chat, extra in zip(self.chats, options, strict=False)]


@dataclass(frozen=True)
class TextReply:
    """How one side turns text into tokens, and where it stops. None where it does not tell."""

    texts: list[list[int] | int | str] | None = None
    """Token ids, or their number where a server gives no more."""
    chats: list[list[int] | int | str] | None = None
    """A string is the error that the chat raised."""
    stop_tokens: frozenset[int] | None = None
    sampling_defaults: dict[str, Any] | None = None


@dataclass(frozen=True)
class Remedies:
    """The engine settings that fix each kind of mismatch."""

    tokenizer: str
    chat_template: str
    stop_tokens: str
    sampling_defaults: str
