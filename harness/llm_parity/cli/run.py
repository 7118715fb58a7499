"""`parity run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from llm_parity.cli import options as o
from llm_parity.cli.check import check
from llm_parity.cli.interrupts import on_interrupt
from llm_parity.errors import InputError, choose


@o.with_options_of(check, *o.FOR_THE_ENGINE, "served_model", "launch", "require", "timeout")
def run(
    matrix_file: Annotated[Path, typer.Argument(help="The matrix.", metavar="MATRIX.toml")],
    out: o.Out = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases, and run none.")] = False,
    history: Annotated[Path | None, typer.Option(help="Default: reports/history.", metavar="DIR")] = None,
    baseline: Annotated[str | None, typer.Option(help="A run folder, or a run's id.", metavar="RUN")] = None,
    known_faults: Annotated[Path | None, typer.Option(help="In place of the matrix's.", metavar="FILE")] = None,
    fail_on: Annotated[str | None, typer.Option(help="any (default) or changes.", metavar="WHAT")] = None,
    release: Annotated[
        bool,
        typer.Option(
            "--release", help="Install nothing, require every check that the engine can give, and fail on any failure."
        ),
    ] = False,
    accept_lost_coverage: Annotated[
        bool, typer.Option("--accept-lost-coverage", help="Hold later runs only to what this one compares.")
    ] = False,
    bisect_budget: Annotated[float | None, typer.Option(help="Seconds for new failures.", metavar="S", min=0)] = None,
    jobs: Annotated[int | None, typer.Option(help="Cases at once. Default: one a GPU.", metavar="N", min=1)] = None,
    ray: Annotated[str | None, typer.Option(help="Spread the cases over a Ray cluster.", metavar="ADDRESS")] = None,
    **shared: Any,
) -> None:
    """Run a matrix of cases, and compare it with the last run. With the same --out, an interrupted run goes on."""
    overrides = o.given(shared) | ({"no_install": True} if release else {})
    from llm_parity.nightly import cluster
    from llm_parity.nightly import matrix as matrices
    from llm_parity.nightly.job import Job
    from llm_parity.pipeline.planning.naming import case_id
    from llm_parity.pipeline.run_writer import default_folder, new_report
    from llm_parity.pipeline.session import Session
    from llm_parity.pipeline.time_left import forecast
    from llm_parity.records import known_faults as faults
    from llm_parity.report import terminal
    from llm_parity.system import hardware

    wanted = fail_on and choose("--fail-on", fail_on, ("any", "changes"))
    if release and wanted == "changes":
        raise InputError("A release fails on every failure that is not a known fault. Leave out --fail-on changes.")
    cluster_gpus = cluster.most_gpus(ray) if ray else None
    if cluster_gpus == 0:
        terminal.show("The cluster has no GPU, and its autoscaler offers none, so the cases run on CPUs.", stderr=True)
    matrix = matrices.load(matrix_file, overrides, cluster_gpus, release)
    matrix.known_faults = known_faults or matrix.known_faults
    matrix.bisect_budget = matrix.bisect_budget if bisect_budget is None else bisect_budget
    for doubt in (*matrix.doubts, *(faults.doubts(faults.load(matrix.known_faults)) if matrix.known_faults else ())):
        terminal.show(f"warning: {doubt}", "yellow", stderr=True)
    if list_cases:
        for item in matrix.left_out:
            terminal.show(f"Left out: {item.case}: {item.reason}", stderr=True)
        terminal.show("\n".join(map(case_id, matrix.cases)))
        terminal.show(forecast(matrix.cases), stderr=True)
        return
    job = Job(
        matrix,
        history or matrix.history or Path("reports/history"),
        baseline,
        changes_only=not release and (wanted or matrix.fail_on) == "changes",
        accept_loss=accept_lost_coverage,
        jobs=jobs or len(hardware.gpus()) or 1,
        ray=ray,
    )
    folder = out or default_folder(new_report("", []))
    with (
        on_interrupt(f"To go on, run the same command with --out {folder}."),
        terminal.Progress() as progress,
        Session(progress.say_briefly) as session,
    ):
        report = job.run(session, folder, progress.named_result if ray or job.jobs > 1 else progress.result)
    terminal.show_report(report, folder)
    raise typer.Exit(report.exit_code)
