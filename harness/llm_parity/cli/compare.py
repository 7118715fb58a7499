"""`parity compare`."""

from typing import Annotated, Any

import typer

from llm_parity.cli import options as o
from llm_parity.cli.check import check
from llm_parity.cli.interrupts import on_interrupt


@o.with_options_of(check)
def compare(
    model: o.Model,
    out: o.Out = None,
    other_engine: Annotated[str | None, o.option("The second engine. Default: the first again.", "SPEC")] = None,
    other_engine_python: Annotated[str | None, o.option("An interpreter that has the second engine.", "PATH")] = None,
    other_engine_arg: Annotated[list[str] | None, o.option("An argument for the second only.", "KEY=VALUE")] = None,
    other_engine_env: Annotated[list[str] | None, o.option("A variable for the second only.", "KEY=VALUE")] = None,
    bitwise: Annotated[bool, o.option("Fail on any difference, however small.", None, "--bitwise")] = False,
    **shared: Any,
) -> None:
    """Run a checkpoint on two engines, versions or settings, and say what changed.

    Exits 1 where either fails or the second is worse beyond noise, 2 on bad input, and 125 where there is no judgement.
    """
    arguments = o.given(shared)
    from llm_parity.pipeline.compare.pairs import OtherEngine, plan_pairs
    from llm_parity.pipeline.planning.naming import model_name
    from llm_parity.pipeline.planning.options import Options
    from llm_parity.pipeline.run_writer import default_folder, new_report
    from llm_parity.pipeline.session import Session
    from llm_parity.report import terminal

    other = OtherEngine(other_engine, other_engine_python, other_engine_arg or (), other_engine_env or ())
    pairs = plan_pairs(model, Options(**arguments), other, bitwise)
    report = new_report(model_name(pairs[0].first), [])
    folder = out or default_folder(report)
    with (
        on_interrupt(f"Any finished cases are in {folder}."),
        terminal.Progress() as progress,
        Session(progress.say) as session,
    ):
        session.engines.warm_up(pairs[0].first)
        from llm_parity.pipeline.compare.running import run_pairs

        report = run_pairs(session, pairs, report, folder, progress.result)
    terminal.show_report(report, folder)
    raise typer.Exit(report.exit_code)
