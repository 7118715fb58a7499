"""`parity history`."""

from pathlib import Path
from typing import Annotated

import typer

from llm_parity.errors import InputError


def history(
    folder: Annotated[Path, typer.Argument(help="The history.", metavar="DIR")] = Path("reports/history"),
    case: Annotated[str, typer.Option(help="Only cases whose id has this in it.", metavar="TEXT")] = "",
    last: Annotated[int, typer.Option(help="How many runs to show.", metavar="N", min=1)] = 14,
    csv: Annotated[Path | None, typer.Option(help="Export every run to this file.", metavar="FILE.csv")] = None,
) -> None:
    """Show each case's verdicts over the last runs, or export them."""
    from llm_parity.report import history as stored
    from llm_parity.report import terminal
    from llm_parity.system.files import write_whole

    frame = stored.read(folder, None if csv else last)
    if frame.empty:
        raise InputError(f"{folder} holds no history. `parity run` adds to it; name its folder if it is elsewhere.")
    frame = frame[frame.case.str.contains(case, regex=False)] if case else frame
    if csv is not None:
        if csv.suffix.lower() != ".csv":
            raise InputError(f"{csv} must end in .csv, so that no other kind of file is overwritten.")
        write_whole(csv, stored.as_csv(frame))
        terminal.show(f"Wrote {len(frame):,} rows to {csv}.")
    else:
        terminal.show_trends(stored.runs_in(frame))
