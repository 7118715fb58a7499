"""`parity check`."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from llm_parity.cli import options as o
from llm_parity.cli.interrupts import on_interrupt

if TYPE_CHECKING:
    from llm_parity.records.case import Case
    from llm_parity.records.finding import Finding
    from llm_parity.records.report import Report


def check(
    model: o.ServedOrNamed = None,
    revision: o.Revision = None,
    trust_remote_code: o.Trust = False,
    format: o.Format = None,
    adapter: o.Adapter = None,
    base: o.Base = None,
    reference: o.Reference = None,
    reference_format: o.ReferenceFormat = None,
    reference_device: o.ReferenceDevice = None,
    engine: o.Engine = None,
    engine_python: o.EnginePython = None,
    engine_arg: o.EngineArg = None,
    engine_env: o.EngineEnv = None,
    served_model: o.ServedModel = None,
    launch: o.Launch = None,
    dtype: o.Dtype = None,
    scenario: o.Scenario = None,
    prompts: o.Prompts = None,
    max_tokens: o.MaxTokens = None,
    require: o.Require = None,
    no_install: o.NoInstall = False,
    timeout: o.Timeout = None,
    out: o.Out = None,
) -> None:
    """Run a checkpoint through transformers and an engine, and compare them.

    Exits 0 on a pass, 1 on a failure, 2 on bad input, and 125 where there is no judgement.
    """
    arguments = o.given(locals())
    from llm_parity.pipeline.planning.cases import plan
    from llm_parity.pipeline.planning.options import Options

    raise typer.Exit(run_and_show(plan(model, Options(**arguments)), out).exit_code)


def run_and_show(cases: "list[Case]", out: Path | None, notes: "tuple[Finding, ...]" = ()) -> "Report":
    from llm_parity.pipeline.planning.naming import model_name
    from llm_parity.pipeline.run import run_cases
    from llm_parity.pipeline.run_writer import default_folder, new_report
    from llm_parity.pipeline.session import Session
    from llm_parity.report import terminal

    report = new_report(model_name(cases[0]), [])
    folder = out or default_folder(report)
    with (
        on_interrupt(f"Any finished cases are in {folder}."),
        terminal.Progress() as progress,
        Session(progress.say) as session,
    ):
        report = run_cases(session, cases, report, folder, progress.result, notes)
    terminal.show_report(report, folder)
    return report
