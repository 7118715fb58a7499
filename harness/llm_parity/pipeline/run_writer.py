"""Writes a run folder as the cases finish, so that an interrupted run keeps them."""

import os
import shlex
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from llm_parity.errors import InputError
from llm_parity.pipeline.machine import this_machine, versions
from llm_parity.records import run_folder
from llm_parity.records.case import DEFAULT_SCENARIO, Case
from llm_parity.records.finding import FAILURES, info
from llm_parity.records.report import CaseResult, Report
from llm_parity.report import html
from llm_parity.system import cache
from llm_parity.system.files import FolderLock, safe_name, write_whole
from llm_parity.system.progress import Notice, Say, notices_only


def new_report(title: str, pending: list[str]) -> Report:
    now = datetime.now(UTC)
    return Report(
        id=f"{now:%Y%m%d-%H%M%S}-{os.urandom(3).hex()}",
        started=now.isoformat(timespec="milliseconds"),
        title=title,
        versions=versions(),
        hardware=this_machine(),
        pending=tuple(pending),
    )


def default_folder(report: Report) -> Path:
    return Path("reports") / report.id


def file_name(case_id: str) -> str:
    return f"{safe_name(case_id)}-{cache.digest(case_id)[:6]}"


def require_outside(folder: Path, sources: list[str | None]) -> None:
    for source in filter(None, sources):
        if Path(source).is_dir() and folder.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"{folder} lies within the checkpoint {source}, which is never written to. Give --out.")


def require_outside_checkpoints(folder: Path, cases: list[Case]) -> None:
    paths = [path for case in cases for path in (case.model, case.base, case.reference, *case.adapters)]
    require_outside(folder, paths)


def require_writable(folder: Path, cases: list[Case]) -> None:
    if folder.is_dir():
        FolderLock(folder).release()  # So that a second run is told at once.
    run_folder.require_replaceable(folder)
    require_outside_checkpoints(folder, cases)


class RunWriter:
    """With no folder, the report is kept in memory only. Once the run has begun, a full disk does not end it."""

    def __init__(self, report: Report, folder: Path | None, resume: bool = False, say: Say = notices_only) -> None:
        self.report, self.folder, self._say = report, folder, say
        self._unwritten: dict[str, InputError] = {}
        if folder is not None:
            self._lock = FolderLock(folder)
            if not resume:
                run_folder.clear(folder)
            run_folder.save(folder, report)

    def write(self, what: str, writing: Callable[[], object]) -> bool:
        try:
            writing()
        except InputError as error:
            self._unwritten[what] = error
            return False
        self._unwritten.pop(what, None)
        return True

    def add(self, result: CaseResult, log: str) -> CaseResult:
        if self.folder is not None:
            name = f"{run_folder.LOGS}/{file_name(result.id)}.log"
            if log and self.write(name, partial(write_whole, self.folder / name, log)):
                result = result.but(log=name)
            has_own_requests = result.case.workload or (result.case.prompts and not result.case.prompts_file)
            if has_own_requests and result.command:
                result = result.but(command=shlex.join(["parity", "rerun", str(self.folder), "--case", result.id]))
            is_of_engine = result.verdict in FAILURES and result.whose not in ("files", "settings")
            if is_of_engine and result.command and not result.next_step and not result.evidence.comparison:
                result = result.but(next_step=shlex.join(["parity", "bisect", str(self.folder), "--case", result.id]))
        cases = [case for case in self.report.cases if case.id != result.id]
        pending = tuple(name for name in self.report.pending if name != result.id)
        self.update(cases=tuple(_across_modes([*cases, result])), pending=pending)
        return self.report.cases[-1]

    def update(self, **changes: Any) -> None:
        self.report = self.report.but(**changes)
        if self.folder is not None:
            self.write(run_folder.REPORT, partial(run_folder.save, self.folder, self.report))

    def finish(self) -> Report:
        """Write the remaining files. What could not be written is bad input, unless that would hide a failure."""
        if self.folder is not None:
            page = self.folder / run_folder.PAGE
            self.write(run_folder.PAGE, partial(html.write_page, [(self.folder, self.report)], page))
            self._lock.release()
        for error in self._unwritten.values():
            if self.report.exit_code != 1 and sys.exception() is None:
                raise error
            self._say(Notice(f"The run folder is not whole. {error}"))
        return self.report


def _across_modes(cases: list[CaseResult]) -> list[CaseResult]:
    """Add notes across modes.

    Where the newest case ran both eager and compiled, the eager result says what the other showed.
    """
    stem = cases[-1].id.rpartition("/")[0]
    ran = {case.scenario: case for case in cases if case.id == f"{stem}/{case.scenario}"}
    eager, compiled = ran.get("plain") or ran.get(DEFAULT_SCENARIO), ran.get("compiled")
    if not eager or not compiled or cases[-1].id not in (eager.id, compiled.id):
        return cases
    if eager.verdict == compiled.verdict == "pass":
        eager = eager.but(eager_only=False)
    elif eager.verdict in FAILURES and compiled.verdict == "pass" and eager.scenario == "plain":  # Equal requests.
        note = info("scenario", "one-mode", "The fault shows in eager mode only, where the check is finer.")
        eager = eager.but(findings=(*eager.findings, note))
    return [eager if case.id == eager.id else case for case in cases]
