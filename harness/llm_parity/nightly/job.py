"""A matrix run: its cases, the comparison with earlier runs, bisecting what is new, and the reports."""

import contextlib
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llm_parity.bisect import folders
from llm_parity.bisect.history import Commits, Versions
from llm_parity.errors import InputError, SetupError
from llm_parity.nightly import cluster, local
from llm_parity.nightly.matrix import Matrix
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.machine import this_machine
from llm_parity.pipeline.outcomes import Finished
from llm_parity.pipeline.planning import naming, preflight
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.pipeline.planning.trust import remember_as_own
from llm_parity.pipeline.run import run_in_turn
from llm_parity.pipeline.run_writer import RunWriter, file_name, new_report, require_writable
from llm_parity.pipeline.session import Session
from llm_parity.records import bisection, known_faults, run_folder
from llm_parity.records.case import Case
from llm_parity.records.finding import FAILURES, warning
from llm_parity.records.identity import settings_digest, why_stale
from llm_parity.records.report import CaseResult, Report
from llm_parity.report import history
from llm_parity.report.changes import with_changes
from llm_parity.report.history import Row
from llm_parity.report.junit import junit
from llm_parity.report.markdown import summary
from llm_parity.system import processes
from llm_parity.system.files import write_whole
from llm_parity.system.progress import Milestone

_OUT_OF_TIME = "the night's bisect_budget ran out. `parity bisect` goes on from there."


@dataclass(frozen=True)
class Job:
    matrix: Matrix
    history: Path
    baseline: str | None = None
    """A run folder, or the id of a run in the history."""
    changes_only: bool = False
    accept_loss: bool = False
    jobs: int = 1
    ray: str | None = None

    def open(self, session: Session, out: Path) -> RunWriter:
        """Go on with an unfinished run of these very cases, and otherwise starts anew."""
        require_writable(out, self.matrix.cases)
        planned = {naming.case_id(case): case for case in self.matrix.cases}
        fresh = new_report(self.matrix.name, list(planned)).but(unfinished=True, left_out=tuple(self.matrix.left_out))
        earlier = run_folder.load(out) if (out / run_folder.REPORT).is_file() else None
        if not earlier or not earlier.unfinished or earlier.versions != fresh.versions:
            return RunWriter(fresh, out, say=session.say)
        writer = RunWriter(earlier, out, resume=True, say=session.say)
        kept = self._still_valid(session, earlier.cases, planned)
        pending = tuple(name for name in planned if name not in {result.id for result in kept})
        writer.update(cases=kept, pending=pending, left_out=fresh.left_out)
        return writer

    def _still_valid(
        self, session: Session, results: tuple[CaseResult, ...], planned: dict[str, Case]
    ) -> tuple[CaseResult, ...]:
        same = [result for result in results if result.id in planned and _is_of(result, planned[result.id])]
        cases = [planned[result.id] for result in same]
        engines = cluster.identities(self.ray, cases) if self.ray and cases else map(session.engines.identify, cases)
        kept = []
        for result, case, engine in zip(same, cases, engines, strict=True):
            now = self._with_commit(result.but(engine=engine)).engine
            reason = why_stale(result, resolve(case).provenance(), now)
            if not self.ray and result.hardware.kind != this_machine().kind:
                reason = "it ran on other hardware"
            if reason:
                session.say(Milestone(f"[resuming] {result.id} runs again, since {reason}"))
            else:
                kept.append(result)
        return tuple(kept)

    def run(self, session: Session, out: Path, on_result: Callable[[CaseResult], None]) -> Report:
        faults = known_faults.load(self.matrix.known_faults) if self.matrix.known_faults else []
        baseline = self._named_baseline()
        if not self.ray:
            preflight.require_disk(self.matrix.cases)
        writer = self.open(session, out)
        if writer.report.cases:
            session.say(Milestone(f"[resuming] {len(writer.report.cases)} cases are finished already"))
        cases = [case for case in self.matrix.cases if naming.case_id(case) in writer.report.pending]
        try:
            with contextlib.closing(self._execute(session, cases)) as finished:
                for done in finished:
                    on_result(writer.add(known_faults.apply(faults, self._with_commit(done.result)), done.log))
            report = writer.report.but(changes_only=self.changes_only, loss_accepted=self.accept_loss)
            rows, frame = history.rows_of(report), history.read(self.history)
            earlier = history.comparable_runs(frame, rows)
            owed = history.coverage_owed(frame, rows) if baseline is None else []
            writer.update(**dict(with_changes(report, earlier, baseline, owed)))
            writer.write("history", lambda: history.append(self.history, rows))
            self._bisect_new_failures(session, writer, out, [*earlier, baseline or []])
            writer.update(unfinished=False)
        finally:
            writer.write(run_folder.SUMMARY, lambda: write_whole(out / run_folder.SUMMARY, summary(writer.report)))
            writer.write(run_folder.JUNIT, lambda: write_whole(out / run_folder.JUNIT, junit(writer.report)))
            writer.finish()
        return writer.report

    def _execute(self, session: Session, cases: list[Case]) -> Generator[Finished, None, None]:
        if self.ray and cases:
            for case in cases:
                remember_as_own(case)  # The nodes would remember it for their own user only.
            return cluster.on_cluster(self.ray, cases)
        return (
            local.side_by_side(cases, self.jobs)
            if self.jobs > 1
            else run_in_turn(session, cases, partial(prepare_case, session))
        )

    def _named_baseline(self) -> list[Row] | None:
        frame = history.read(self.history)  # Also so that a damaged history is refused before the night's work.
        if self.baseline is None:
            return None
        if Path(self.baseline).is_dir():
            return history.rows_of(run_folder.load(Path(self.baseline)))
        if not (runs := history.runs_in(frame[frame.run == self.baseline])):
            raise InputError(f"--baseline {self.baseline} is neither a run folder nor a run in {self.history}.")
        return runs[0]

    def _with_commit(self, result: CaseResult) -> CaseResult:
        if checkout := self.matrix.checkouts.get(result.id):
            code, output = processes.run(["git", "-C", str(checkout.repo), "rev-parse", "HEAD"], timeout=60)
            return result.but(engine=result.engine.but(commit=output.strip())) if code == 0 else result
        return result

    def _bisect_new_failures(self, session: Session, writer: RunWriter, out: Path, earlier: list[list[Row]]) -> None:
        kinds = ("newly failing", "new") if writer.report.baseline else ()
        new = {change.case for change in writer.report.changes if change.kind in kinds}
        deadline = time.monotonic() + self.matrix.bisect_budget
        for result in [case for case in writer.report.cases if case.id in new and not case.known_fault]:
            if result.verdict not in FAILURES or result.bisect or self.matrix.bisect_budget <= 0:
                continue
            session.say(Milestone(f"[bisecting] {result.id}"))
            good = [row for run in earlier for row in run if row.case == result.id and row.verdict == "pass"]
            place = f"{run_folder.BISECTS}/{file_name(result.id)}"
            planned = next(case for case in self.matrix.cases if naming.case_id(case) == result.id)
            try:
                if (seconds := deadline - time.monotonic()) <= 0:
                    raise SetupError(f"It was not bisected: {_OUT_OF_TIME}")
                span = self._span(result, good[-1]) if good else None
                bisected = folders.bisect_into(session, result.but(case=planned), out / place, seconds, span)
                result = result.but(bisect=f"{place}/{bisection.RESULT}")
                if not bisected.complete:
                    raise SetupError(f"It was bisected only in part: {_OUT_OF_TIME}")
            except (InputError, SetupError) as error:
                result = result.but(findings=(*result.findings, warning("bisect", "not-bisected", str(error))))
            writer.update(cases=tuple(result if case.id == result.id else case for case in writer.report.cases))

    def _span(self, result: CaseResult, good: Row) -> Versions | Commits | None:
        """Return the span from the last good engine to this one, where they differ."""
        checkout, engine = self.matrix.checkouts.get(result.id), result.engine
        if checkout and good.engine_commit and engine.commit and engine.commit != good.engine_commit:
            return Commits.between(checkout.repo, good.engine_commit, engine.commit, checkout.build)
        if engine.version != good.engine_version:
            try:
                return Versions.between(f"{good.engine_version}..{engine.version}", result.case)
            except (InputError, SetupError):
                return (
                    None  # A server, or builds between releases: the options and the workload are still worth finding.
                )
        return None


def _is_of(result: CaseResult, case: Case) -> bool:
    return result.case == naming.without_secrets(case) and result.settings == settings_digest(case)
