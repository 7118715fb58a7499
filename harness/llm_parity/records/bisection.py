"""What bisecting found: the content of bisect.json."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from llm_parity.records.base import Record, parse, require_version, stored_only_if_set
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding, Verdict
from llm_parity.records.workload import Request
from llm_parity.system.files import read_json

SCHEMA = 1
RESULT, ISSUE, REPRO = "bisect.json", "issue.md", "repro.py"
TrialOutcome = Literal["hit", "clean", "other", "skipped"]
"""The same fault; no fault; another fault; no judgement."""


class Trial(Record):
    stage: str
    change: str
    outcome: TrialOutcome
    verdict: Verdict | None = None
    detail: str = ""
    seconds: float = 0.0
    cached: bool = False


class Boundary(Record):
    before: str
    after: str
    change: Literal["broke", "fixed"]
    untested: tuple[str, ...] = ()
    """What lies between the two. Where there is any, the answer is a range."""


class Blame(Record):
    engine_module: str | None = None
    """What the engine calls `module`."""
    module: str
    proved: bool
    """With the reference's output in place of all the blamed modules', the divergence goes."""
    showed_in_logits: bool = True
    """False where the logits were within noise to begin with, so that no replacement can prove anything."""
    parts: tuple[str, ...] = ()
    score_before: float | None = None
    """Log-probability error as a multiple of the floor, before and after this module was replaced."""
    score_after: float | None = None


class Bisection(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    case_id: str
    verdict: Verdict
    first_fault: str | None
    reproduced: bool = False
    complete: bool = False
    rate: float | None = None
    """The share of repeats in which the fault showed."""
    needs: tuple[str, ...] = ()
    requests: tuple[Request, ...] = ()
    findings: tuple[Finding, ...] = ()
    layers: tuple[Blame, ...] = ()
    boundary: Boundary | None = None
    alike_at_both_ends: bool = stored_only_if_set(False)
    """The first and the last release or commit both have the fault, or neither has."""
    repro_confirmed: bool | None = None
    notes: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    case: Case


def load(path: Path) -> Bisection:
    data = read_json(path)
    require_version(data.get("schema"), SCHEMA, path)
    return parse(Bisection, data, path)
