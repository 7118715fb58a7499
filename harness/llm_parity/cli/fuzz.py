"""`parity fuzz`."""

from typing import Annotated, Any

import typer

from llm_parity.cli import options as o
from llm_parity.cli.check import check
from llm_parity.errors import InputError


@o.with_options_of(check)
def fuzz(
    model: o.ServedOrNamed = None,
    seed: Annotated[int, typer.Option(help="The same seed draws the same examples.", metavar="N")] = 0,
    examples: Annotated[int, typer.Option(help="How many workloads to draw.", metavar="N", min=1)] = 100,
    out: o.Out = None,
    **shared: Any,
) -> None:
    """Look for faults that no fixed prompt shows. A failure is shrunk, and written as an ordinary run folder."""
    arguments = o.given(shared)
    from llm_parity.fuzz.run import fuzz_cases
    from llm_parity.pipeline.planning.cases import plan
    from llm_parity.pipeline.planning.options import Options, names
    from llm_parity.pipeline.run_writer import default_folder, new_report
    from llm_parity.pipeline.session import Session
    from llm_parity.records.api import FEATURES
    from llm_parity.report import terminal

    if set(names(shared["scenario"] or ())) - {"plain", "compiled", *FEATURES}:
        choices = f"plain or compiled, or on a server {', '.join(FEATURES)}"
        raise InputError(f"fuzz draws its own workloads, so --scenario takes only {choices}.")
    cases = plan(model, Options(**{"scenario": "plain", **arguments}), mix_adapters=True)
    report = new_report(f"fuzz, seed {seed}", [])
    folder = out or default_folder(report)
    with terminal.Progress() as progress, Session(progress.say_briefly) as session:
        report = fuzz_cases(session, cases, seed, examples, report, folder)
    terminal.show_report(report, folder)
    raise typer.Exit(report.exit_code)
