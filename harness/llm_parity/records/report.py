"""What a run found: the content of report.json."""

from typing import Any, Literal

from pydantic import Field, computed_field

from llm_parity.records.base import Record, stored_only_if_set
from llm_parity.records.case import Case
from llm_parity.records.coverage import Coverage
from llm_parity.records.evidence import Comparison, Evidence
from llm_parity.records.finding import CheckState, Finding, Verdict, by_importance, errors_in, exit_code, worst
from llm_parity.records.symptoms import Symptom
from llm_parity.records.workload import Workload

SCHEMA = 1
PLANTED = "The test plants this failure, and expects it."
ChangeKind = Literal[
    "newly failing", "lost coverage", "missing", "flaky", "still failing", "drifting", "fixed", "new", "unchanged"
]
Whose = Literal["files", "settings", "engine", "engine-or-settings"]
"""Where a failure's cause lies."""
_OLD_NEWS: tuple[ChangeKind, ...] = ("still failing", "unchanged", "lost coverage")


class EngineIdentity(Record):
    """A version alone does not identify an engine: forks reuse version strings."""

    name: str
    version: str = "unknown"
    build: str | None = None
    commit: str | None = None
    code_hash: str | None = None
    plugins: tuple[str, ...] = ()
    libraries: dict[str, str] = Field(default_factory=dict)
    device: str | None = None
    compiled: bool | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    environment: dict[str, str] = Field(default_factory=dict)

    inherited: dict[str, str] = Field(default_factory=dict, exclude_if=lambda variables: not variables)
    """The variables for engines and their libraries that it had from the shell."""
    argument_hashes: dict[str, str] = Field(default_factory=dict, exclude_if=lambda hashes: not hashes)
    """Of the modules and files that its arguments name."""

    @property
    def code(self) -> tuple[object, ...] | None:
        """Equal where the same code runs. None for a server, which can change behind its address without saying so."""
        if not self.code_hash:
            return None
        return (
            self.name,
            self.version,
            self.code_hash,
            self.plugins,
            self.libraries,
            self.inherited,
            self.argument_hashes,
        )


class Provenance(Record):
    role: str
    source: str
    revision: str | None
    files: dict[str, str]
    """SHA-256 by file name."""


class Hardware(Record):
    cpu: str
    cores: int
    memory_gb: int
    gpus: tuple[str, ...]
    system: str

    @property
    def kind(self) -> str:
        """Runs are comparable where this is equal."""
        return self.gpus[0] if self.gpus else self.cpu


class CaseResult(Record):
    id: str
    model: str
    format: str
    dtype: str
    scenario: str
    engine: EngineIdentity
    hardware: Hardware
    verdict: Verdict
    first_fault: str | None = None
    findings: tuple[Finding, ...] = ()
    symptoms: tuple[Symptom, ...] = stored_only_if_set(())
    checks: dict[str, CheckState] = Field(default_factory=dict)
    coverage: Coverage = Coverage()
    metrics: dict[str, float] = Field(default_factory=dict)
    seconds: float = 0.0
    eager_only: bool = False
    stand_in_for: str | None = None
    known_fault: str | None = None
    """The address of the report, where the case fails just as the known-faults file says; or PLANTED."""
    whose: Whose | None = stored_only_if_set(None)
    command: str = ""
    next_step: str = stored_only_if_set("")
    """One command, to run as it stands."""
    log: str | None = None
    bisect: str | None = None
    """Like `log`, a path within the run folder."""
    checkpoints: tuple[Provenance, ...] = ()
    settings: str = ""
    """A digest of the options that make it this case, and that its id leaves out."""
    case: Case
    workload: Workload | None = None
    evidence: Evidence = Evidence()

    @property
    def errors(self) -> list[Finding]:
        return by_importance(errors_in(self.findings))

    @property
    def cause(self) -> Finding | None:
        """The one finding that a reader should act on. Wrong weights come before the wrong output that they give."""
        errors = self.errors
        features = [finding for finding in self.findings if finding.code == "adapter-feature"]
        if features and self.verdict == "unsupported" and errors and errors[0].check == "engine":
            return features[0]
        if not errors:
            unjudged = (finding for finding in self.findings if finding.code == "required")
            return next(unjudged, None) if self.verdict != "pass" else None
        if errors[0].is_cause or errors[0].check == "checkpoint" or not self.first_fault:
            return errors[0]
        there = [finding for finding in errors if f"{finding.where}.".startswith(f"{self.first_fault}.")]
        return next((finding for finding in there if finding.check == "weights"), next(iter(there), errors[0]))


class Change(Record):
    case: str
    kind: ChangeKind
    detail: str = ""
    excusable: bool = True
    """False where nothing is being compared, which must not turn green by lasting."""


class LeftOut(Record):
    """A case of a suite or a matrix that does not suit the model, the engine or the machine."""

    case: str
    reason: str


class TrendPoint(Record):
    started: str
    version: str
    verdict: Verdict
    kl_ratio: float | None
    commit: str = stored_only_if_set("")


class Report(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    id: str
    started: str
    title: str = ""
    versions: dict[str, str]
    hardware: Hardware
    cases: tuple[CaseResult, ...] = ()
    pending: tuple[str, ...] = ()
    """Cases that were planned and have not run."""
    left_out: tuple[LeftOut, ...] = ()
    unfinished: bool = False
    """A matrix run that was cut short, and can go on."""
    baseline: str | None = None
    baseline_title: str = stored_only_if_set("")
    """When it ran, and on which engine."""
    changes: tuple[Change, ...] = ()
    trends: dict[str, tuple[TrendPoint, ...]] = Field(default_factory=dict)
    changes_only: bool = False
    """Failures that the baseline has too do not fail the run."""
    loss_accepted: bool = False
    """What this run compared is all that later runs are held to."""
    comparison: Comparison | None = stored_only_if_set(None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        """The worst verdict among the cases that are not known faults."""
        verdicts: list[Verdict] = ["pass" if case.known_fault else case.verdict for case in self.cases]
        return worst([*verdicts, "inconclusive"] if self.pending else verdicts)

    @property
    def lost_coverage(self) -> list[Change]:
        if self.loss_accepted:
            return []
        return [change for change in self.changes if change.kind in ("lost coverage", "missing")]

    @property
    def exit_code(self) -> int:
        if self.lost_coverage:
            return 1
        if not self.changes_only or self.pending:
            return exit_code(self.verdict)
        old = {change.case for change in self.changes if change.kind in _OLD_NEWS and change.excusable}
        return exit_code(worst(["pass", *(c.verdict for c in self.cases if not c.known_fault and c.id not in old)]))
