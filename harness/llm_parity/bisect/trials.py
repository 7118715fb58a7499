"""Runs trials within a time budget, and remembers them, so that an interrupted search goes on where it was."""

import math
import time
from collections.abc import Callable

from llm_parity import __version__
from llm_parity.bisect.fault import Fault
from llm_parity.bisect.screening import screened
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.session import Session
from llm_parity.records.bisection import Trial, TrialOutcome
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from llm_parity.system import cache
from llm_parity.system.files import write_whole
from llm_parity.system.progress import Milestone

_MOST_TRIES = 12
_MISS_CHANCE = 0.05


class OutOfTimeError(Exception):
    pass


class Trials:
    def __init__(self, session: Session, fault: Fault, seconds: float) -> None:
        self.session, self.fault, self.deadline = session, fault, time.monotonic() + seconds
        self.log: list[Trial] = []
        self.always_fresh = False
        self._tries = 1
        self._memory = cache.area("trials")
        self._context: object = None

    def remember_for(self, result: CaseResult) -> None:
        """Keep trials for this engine, by its identity and not its version alone, and for these very files."""
        engine = result.engine
        files = [checkpoint.files for checkpoint in result.checkpoints]
        if engine.code:
            self._context = (
                __version__,
                engine.code,
                engine.commit,
                files,
                self.fault,
                self.session.limits,
                result.hardware,
            )
            self._memory = cache.entry("trials", cache.digest(self._context), lambda folder: None)

    def allow_for(self, rate: float) -> None:
        """Give a fault that comes and goes enough tries that a miss is unlikely."""
        if rate < 1:
            self._tries = min(_MOST_TRIES, math.ceil(math.log(_MISS_CHANCE) / math.log(1 - max(rate, 0.01))))

    def require_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def live(self, stage: str, change: str, case: Case, fresh: bool = False) -> tuple[TrialOutcome, CaseResult]:
        self.require_time()
        started = time.monotonic()
        result = run_case(self.session, case, self.fault.scope, fresh or self.always_fresh).result
        return self._noted(stage, change, result, started), result

    def quick(self, stage: str, change: str, case: Case) -> TrialOutcome:
        """Run a trial of which only the outcome is needed."""
        if not self.fault.shows_in_replay:
            return self.live(stage, change, case)[0]
        self.require_time()
        started = time.monotonic()
        if result := screened(self.session, case, self.fault, self.always_fresh):
            return self._noted(stage, change, result, started)
        seconds = round(time.monotonic() - started, 1)
        self.note(Trial(stage=stage, change=change, outcome="hit", verdict="diverged", seconds=seconds))
        return "hit"

    def _noted(self, stage: str, change: str, result: CaseResult, started: float) -> TrialOutcome:
        outcome = self.fault.outcome(result)
        detail = (
            next((finding.message[:300] for finding in result.errors), "") if outcome in ("other", "skipped") else ""
        )
        seconds = round(time.monotonic() - started, 1)
        self.note(
            Trial(stage=stage, change=change, outcome=outcome, verdict=result.verdict, detail=detail, seconds=seconds)
        )
        return outcome

    def note(self, trial: Trial) -> None:
        self.log.append(trial)
        outcome = f"{trial.outcome} (cached)" if trial.cached else trial.outcome
        self.session.say(Milestone(f"[trial {len(self.log)}] {trial.stage}: {trial.change}: {outcome}"))

    def run(
        self, stage: str, change: str, case: Case, key: object = None, set_up: Callable[[], str | None] = lambda: None
    ) -> TrialOutcome:
        """Run a trial, or recall it.

        `key` stands for the case in the cache, and `set_up` may give a reason to skip it.
        """
        note = self._memory / f"{cache.digest(key or case.model_dump(), self.always_fresh, self._tries)}.json"
        if self._context and note.is_file():
            trial = Trial.model_validate_json(note.read_bytes())
            self.note(trial.but(stage=stage, change=change, cached=True, seconds=0.0))
            return trial.outcome
        self.require_time()
        if reason := set_up():
            self.note(Trial(stage=stage, change=change, outcome="skipped", detail=reason))
            return "skipped"
        for _ in range(self._tries):
            outcome = self.quick(stage, change, case)
            if outcome != "clean":
                break
        if self._context and outcome != "skipped":  # A skip may be the network's doing.
            write_whole(note, self.log[-1].model_dump_json())
        return outcome
