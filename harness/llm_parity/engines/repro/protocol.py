"""What an engine is told in order to write repro.py, a script that shows a fault without llm-parity."""

from dataclasses import dataclass
from typing import Any, Protocol

from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.protocol import Deployment
from llm_parity.records.case import Case
from llm_parity.records.workload import Workload


@dataclass(frozen=True)
class NumericFault:
    """The limits are multiples of transformers' rounding error. The lists have one for each request."""

    logprob_limits: list[float]
    position_limit: float
    block: tuple[str, str] | None
    """The module to replay, by its names in transformers and in the engine."""
    block_limits: list[float]
    row_limit: float
    weight_limit: float


@dataclass(frozen=True)
class TextFault:
    tokenizer: str
    texts: list[str]
    chats: list[dict[str, Any]]
    stop_tokens: list[int]


@dataclass(frozen=True)
class ReproCase:
    case: Case
    sources: Sources
    deployment: Deployment
    workload: Workload
    fault: NumericFault | TextFault | None
    """None where the engine raises, hangs or dies."""


class ReproWriter(Protocol):
    def script(self, repro: ReproCase) -> str | None:
        """Return None where a script cannot show this fault by itself."""

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        """Return what the engine is started with, without the model and the probes."""

    def python(self, case: Case) -> str | None:
        """Return the interpreter that has the engine, if that is installed."""
