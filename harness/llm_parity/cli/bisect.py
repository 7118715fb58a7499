"""`parity bisect`."""

from pathlib import Path
from typing import Annotated

import typer

from llm_parity.cli import options as o
from llm_parity.cli.interrupts import on_interrupt
from llm_parity.errors import InputError


def bisect(
    run_dir: o.RunDir,
    case: o.CaseId = None,
    versions: Annotated[str | None, typer.Option(help="Search these releases of the engine.", metavar="A..B")] = None,
    git: Annotated[Path | None, typer.Option(help="Search the commits of this checkout.", metavar="REPO")] = None,
    good: Annotated[str | None, typer.Option(help="A commit without the fault.", metavar="REV")] = None,
    bad: Annotated[str | None, typer.Option(help="A commit with it.", metavar="REV")] = None,
    build: Annotated[str | None, typer.Option(help="A shell command that builds a commit.", metavar="CMD")] = None,
    budget: Annotated[float, typer.Option(help="Seconds after which no trial starts.", metavar="S", min=0)] = 3600,
    trust_run: o.TrustRun = False,
    out: Annotated[Path | None, typer.Option(help="Default: within the run folder.", metavar="DIR")] = None,
) -> None:
    """Find the options, the smallest workload, the module and the release or commit that a failure needs.

    Writes bisect.json, issue.md and repro.py. Exits 0 where the search finished, and 125 where it did not.
    """
    from llm_parity.bisect import folders, history
    from llm_parity.pipeline.planning.trust import require_own
    from llm_parity.pipeline.session import Session
    from llm_parity.records import run_folder
    from llm_parity.report import bisect_summary, terminal

    if (versions and git) or bool(git) != bool(good) or bool(git) != bool(bad) or (build and not git):
        raise InputError("Give --versions A..B, or --git REPO with --good and --bad (and --build), or neither.")
    result = run_folder.pick(run_folder.load(run_dir), case)
    if not trust_run:
        require_own(result.case)
    folder = folders.choose(run_dir, result, out)
    points: history.Versions | history.Commits | None = (
        history.Versions.between(versions, result.case) if versions else None
    )
    if git and good and bad:
        points = history.Commits.between(git, good, bad, build)
    with (
        on_interrupt("The same command goes on from the trials that are cached."),
        terminal.Progress() as progress,
        Session(progress.say_briefly) as session,
    ):
        bisection = folders.bisect_into(session, result, folder, budget, points)
    if out is None:
        folders.link(run_dir, result, folder)
    last = f"{len(bisection.trials)} trials. The results are in {folder}."
    terminal.show("\n".join(["", *bisect_summary.summary(bisection), last]))
    is_answered = bisection.boundary or bisection.alike_at_both_ends if points else bisection.reproduced
    raise typer.Exit(0 if bisection.complete and is_answered else 125)
