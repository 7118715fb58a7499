"""What the runner asks of every engine."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.records.case import Workload
from llm_parity.records.finding import Verdict
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Internals, Remedies, Tap, TextQuery, TextReply, Trace

_UNSUPPORTED = re.compile(
    r"not (yet |currently )?(be )?support|only supports|NotImplementedError|Unknown quantization method|"
    r"unknown model architecture|(?-i:Unsupported) ",
    re.IGNORECASE,
)
_NO_ROOM = re.compile(r"out of memory|OutOfMemory|Cannot allocate memory|Free memory on device|No space left", re.I)
_ERROR_LINE = re.compile(r"\b[\w.]*(?:Error|Exception): .*|\berror\b.*")


class EngineFailure(Exception):
    """The engine gave no answer. This is a verdict on the case, and the run goes on."""

    def __init__(self, verdict: Verdict, message: str) -> None:
        super().__init__(message)
        self.verdict = verdict

    @classmethod
    def judged(cls, otherwise: Verdict, message: str) -> "EngineFailure":
        """A refusal and a lack of memory are not faults of the engine."""
        if _NO_ROOM.search(message):
            return cls("inconclusive", message)
        return cls("unsupported" if _UNSUPPORTED.search(message) else otherwise, message)


def errors_in_log(log: Path, start: int = 0) -> str:
    """The engine's own words on why it stopped. The first error is the cause, and the last is how it ended."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2**20))
        lines = file.read().decode(errors="replace").splitlines()
    found = [match[0] for line in lines if "WARN" not in line and (match := _ERROR_LINE.search(line))]
    telling = list(dict.fromkeys(found[:1] + found[-1:])) or [line for line in lines if line.strip()][-1:]
    return " ".join(line.strip()[:500] for line in telling)


@dataclass(frozen=True)
class Traits:
    """What an engine can do, so that no caller need ask which engine it has."""

    name: str
    formats: tuple[str, ...]
    remedies: Remedies
    """With {folder} for the folder that has the right tokenizer, and {stops} for the right stop tokens."""
    on_request: tuple[str, ...] = ()
    """Formats that it may take, and that `all` leaves out."""
    probes: bool = False
    """It shows its layers and weights, and its scheduler can be set."""
    starts_it: bool = True
    """False for a server that is running already."""
    gguf_only: bool = False
    dtype: str | None = None
    """The precision of its arithmetic, where that cannot be chosen."""


@dataclass(frozen=True)
class Deployment:
    model: Checkpoint
    adapters: tuple[Checkpoint, ...]
    revision: str | None
    trust_remote_code: bool
    dtype: str
    quantise_inflight: bool
    max_length: int
    total_tokens: int
    adapters_at_once: int
    chunk_tokens: int | None
    compiled: bool
    arguments: dict[str, Any]
    timeout: float
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Probes:
    folder: Path
    taps: list[Tap] = field(default_factory=list)
    requests: list[int] | None = None
    """Those whose rows are recorded; all by default."""
    forced_tokens: list[list[int]] | None = None
    """The engine decodes these, whatever it would choose."""
    replacements: Path | None = None
    """A safetensors file: for some taps' keys, rows to put in place of the engine's, and `rows` to key them."""


class Vocabulary(Protocol):
    """For engines that take or give text where the harness has token ids."""

    def decode(self, token_ids: list[int], skip_special: bool = False) -> str: ...
    def encode(self, text: str, special: bool = True) -> list[int]: ...
    def token_for(self, text: str) -> int | None: ...


class Served(Protocol):
    """A loaded model. Each method raises EngineFailure where the engine does not answer."""

    identity: EngineIdentity
    notes: list[str]
    """What the harness had to assume."""

    def generate(self, workload: Workload, probes: Probes, vocabulary: Vocabulary) -> Trace: ...
    def internals(self, folder: Path, positions: list[int]) -> Internals | None: ...
    def text(self, query: TextQuery) -> TextReply: ...
    def close(self) -> None: ...


class Engine(Protocol):
    traits: Traits
    log: Path
    """What the engine has printed since the last load began."""

    def warm_up(self, compiled: bool) -> None:
        """Begins slow preparations, and returns at once."""

    def identity(self) -> EngineIdentity:
        """As much as is known so far."""

    def load(self, deployment: Deployment, fresh: bool) -> Served:
        """Unless `fresh`, it may return the last one again, if that is the same deployment."""

    def unload(self) -> None: ...
    def close(self) -> None: ...
