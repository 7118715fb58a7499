"""`parity record`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm_parity.cli import options as o
from llm_parity.cli.check import check
from llm_parity.cli.interrupts import on_interrupt
from llm_parity.errors import InputError

if TYPE_CHECKING:
    from llm_parity.records.capture import Capture


@o.with_options_of(check)
def record(
    model: o.ServedOrNamed = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the capture. Required.", metavar="DIR")] = None,
    **shared: Any,
) -> None:
    """Run a checkpoint on the engine alone, and keep all that `parity judge` needs to judge it elsewhere.

    Exits 0 where the engine answered in every case, and 125 where it did not: judging says whose fault that is.
    """
    arguments = o.given(shared)
    if out is None:
        raise InputError("Name the folder for the capture with --out.")
    from llm_parity.pipeline.planning.cases import plan
    from llm_parity.pipeline.planning.naming import case_id
    from llm_parity.pipeline.planning.options import Options
    from llm_parity.pipeline.record_folder import record_cases
    from llm_parity.pipeline.session import Session
    from llm_parity.records.capture import Failure
    from llm_parity.report import terminal

    cases = plan(model, Options(**arguments))
    captures: list[Capture] = []
    with (
        on_interrupt(f"Any finished cases are in {out}."),
        terminal.Progress() as progress,
        Session(progress.say) as session,
    ):
        record_cases(session, cases, out, captures.append)
    failures = {case_id(capture.case): capture.outcome for capture in captures if isinstance(capture.outcome, Failure)}
    for name, failure in failures.items():
        terminal.show(f"{name}: the engine gave no answer. {failure.message}", "yellow")
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    count = f"{len(captures)} case{'s' if len(captures) > 1 else ''}"
    terminal.show(f"Recorded {count}, {size / 1e6:,.1f} MB. Nothing is judged yet: run `parity judge {out}`.", "bold")
    raise typer.Exit(125 if failures else 0)
