"""`parity report`."""

from pathlib import Path
from typing import Annotated

import typer

from llm_parity.errors import InputError


def report(
    run_dirs: Annotated[list[Path], typer.Argument(help="One or more run folders.", metavar="RUN_DIR...")],
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="FILE.html")],
    baseline: Annotated[Path | None, typer.Option(help="The run to compare with.", metavar="RUN_DIR")] = None,
    summary: Annotated[Path | None, typer.Option(help="Also write a Markdown summary.", metavar="FILE.md")] = None,
) -> None:
    """Build one HTML page from run folders alone."""
    from llm_parity.records import run_folder
    from llm_parity.report import diagnosis, html, markdown, terminal
    from llm_parity.report.headline import headline
    from llm_parity.system.files import write_whole

    for path, suffixes in ((out, (".html", ".htm")), (summary, (".md",))):
        if path is not None and path.suffix.lower() not in suffixes:
            raise InputError(f"{path} must end in {suffixes[0]}, so that no other kind of file is overwritten.")
    runs = [(folder, run_folder.load(folder)) for folder in run_dirs]
    merged = html.write_page(runs, out, run_folder.load(baseline) if baseline else None)
    if summary:
        write_whole(summary, markdown.summary(merged))
    terminal.show(f"{headline(merged)[1]} ({diagnosis.tally(merged)}). Wrote {out}.")
