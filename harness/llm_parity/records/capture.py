"""A capture: all that an engine did in one case. It is enough to judge the case without the engine."""

from pathlib import Path

from pydantic import Field

from llm_parity.records.api import ApiAnswers
from llm_parity.records.base import Record, stored_only_if_set
from llm_parity.records.calibration import Calibration
from llm_parity.records.case import Case
from llm_parity.records.coverage import Gap, Kernel, Plan
from llm_parity.records.finding import Verdict
from llm_parity.records.pooling import Pooled
from llm_parity.records.report import EngineIdentity, Hardware, Provenance
from llm_parity.records.trace import ApiBehaviour, Generated, Reload, Remedies, TextQuery, TextReply
from llm_parity.records.workload import Workload

SCHEMA = 6
"""Older versions are read as they are: they have fewer kinds of taps, probes and requests."""


class Failure(Record):
    """Why the engine gave no answer."""

    verdict: Verdict
    message: str
    ending: str | None = None


class Answers(Record):
    """What a loaded engine gave, beside its rows and weight probes."""

    plan: Plan
    habits: ApiBehaviour
    remedies: Remedies
    completions: list[Generated]
    text_query: TextQuery | None = None
    text_reply: TextReply | None = None
    gaps: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()
    reload: Reload | None = None
    api: ApiAnswers | None = stored_only_if_set(None)
    pooled: tuple[Pooled, ...] = stored_only_if_set(())


class Capture(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    case: Case
    """Without its secrets."""
    settings: str
    """As in a result."""
    engine: EngineIdentity
    eager_only: bool = False
    hardware: Hardware
    calibration: Calibration | None = None
    """That of the machine that made it."""
    checkpoints: tuple[Provenance, ...] = ()
    workload: Workload | None = None
    """None where the case could not be prepared."""
    outcome: Answers | Failure
    seconds: float = 0.0
    log: str = ""
    files: dict[str, str] = Field(default_factory=dict)
    """The size and hash of each file in its folder."""
    folder: Path = Field(default=Path(), exclude=True)
    """Where its rows, weight probes and seeded adapters are now."""

    @property
    def kernels(self) -> tuple[Kernel, ...] | None:
        return self.outcome.plan.kernels if isinstance(self.outcome, Answers) else None
