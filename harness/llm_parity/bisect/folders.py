"""Where the result of bisecting goes."""

from __future__ import annotations

from pathlib import Path

from llm_parity.bisect.history import Commits, Versions
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.stored import stored_case
from llm_parity.pipeline.run_writer import RunWriter, file_name, require_outside
from llm_parity.pipeline.session import Session
from llm_parity.records import bisection, run_folder
from llm_parity.records.bisection import Bisection
from llm_parity.records.finding import FAILURES
from llm_parity.records.report import CaseResult


def choose(run_dir: Path, result: CaseResult, out: Path | None) -> Path:
    """Return by default the run folder itself, or a folder within it where the run has several failures."""
    if result.verdict not in (*FAILURES, "unsupported"):
        raise InputError(f"{result.id} has the verdict {result.verdict}, so there is no fault to search for.")
    if out is None:
        alone = sum(case.verdict in FAILURES for case in run_folder.load(run_dir).cases) <= 1
        folder = (
            run_dir if alone and result.verdict in FAILURES else run_dir / run_folder.BISECTS / file_name(result.id)
        )
        if not folder.resolve().is_relative_to(run_dir.resolve()):
            raise InputError(f"{folder} is behind a link that leads out of the run folder. Give --out a new folder.")
        return folder
    require_outside(out, [result.case.model, *result.case.adapters])
    ours = (out / bisection.RESULT).is_file() or (out / run_folder.REPORT).is_file()
    if out.exists() and not ours and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and holds no earlier result, so it is left alone. Give --out a new folder.")
    return out


def bisect_into(
    session: Session, result: CaseResult, folder: Path, seconds: float, points: Versions | Commits | None
) -> Bisection:
    session.engines.warm_up(stored_case(result))
    from llm_parity.bisect.investigation import Investigation  # It imports torch, and the engine starts meanwhile.

    return Investigation(session, result, folder, seconds).run(points)


def link(run_dir: Path, result: CaseResult, folder: Path) -> None:
    """Let the run's page show the result."""
    writer = RunWriter(run_folder.load(run_dir), run_dir, resume=True)
    place = (folder / bisection.RESULT).relative_to(run_dir).as_posix()
    writer.update(cases=tuple(c.but(bisect=place) if c.id == result.id else c for c in writer.report.cases))
    writer.finish()
