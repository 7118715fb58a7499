"""`parity judge`."""

from pathlib import Path
from typing import Annotated

import typer

from llm_parity.cli import options as o
from llm_parity.cli.interrupts import on_interrupt


def judge(
    capture: Annotated[Path, typer.Argument(help="A folder that `parity record` wrote.", metavar="DIR")],
    model: Annotated[
        list[str] | None,
        typer.Option(help="Where a recorded model, adapter or original is now. May be repeated.", metavar="PATH"),
    ] = None,
    reference_device: o.ReferenceDevice = None,
    trust_remote_code: o.Trust = False,
    out: o.Out = None,
) -> None:
    """Judge a capture against transformers. No engine is needed. The run folder and exit codes are those of `check`."""
    from llm_parity.records import capture_folder

    capture_folder.read_index(capture)  # A wrong folder is told before the slow imports.
    from llm_parity.pipeline.judge_folder import CaptureJudge
    from llm_parity.pipeline.run_writer import default_folder, new_report
    from llm_parity.report import terminal

    report = new_report("", [])
    folder = out or default_folder(report)
    with on_interrupt(f"Any finished cases are in {folder}."), terminal.Progress() as progress:
        judging = CaptureJudge(progress.say, reference_device, trust_remote_code)
        report = judging.judge_folder(capture, model or [], report, folder, progress.result)
    terminal.show_report(report, folder)
    raise typer.Exit(report.exit_code)
