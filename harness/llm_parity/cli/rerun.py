"""`parity rerun`."""

import typer

from llm_parity.cli import options as o
from llm_parity.cli.check import run_and_show
from llm_parity.errors import InputError


def rerun(
    run_dir: o.RunDir,
    case: o.CaseId = None,
    engine: o.Engine = None,
    engine_python: o.EnginePython = None,
    out: o.Out = None,
) -> None:
    """Repeat a case from its run folder, on the same engine or another. The exit codes suit `git bisect run`."""
    from llm_parity.records import run_folder
    from llm_parity.runner.planning.stored import stored_case, what_has_changed

    if out is not None and out.resolve() == run_dir.resolve():
        raise InputError("--out is the run folder itself, whose other results would be lost. Give another folder.")
    result = run_folder.pick(run_folder.load(run_dir), case)
    again = stored_case(result, engine, engine_python)
    raise typer.Exit(run_and_show([again], out, tuple(what_has_changed(result, again))).exit_code)
