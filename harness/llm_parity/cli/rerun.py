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
    trust_run: o.TrustRun = False,
    out: o.Out = None,
) -> None:
    """Repeat a case from its run folder, on the same engine or another. The exit codes suit `git bisect run`."""
    from llm_parity.pipeline.planning.stored import stored_case, what_has_changed
    from llm_parity.pipeline.planning.trust import require_own
    from llm_parity.records import run_folder

    if out is not None and out.resolve() == run_dir.resolve():
        raise InputError("--out is the run folder itself, whose other results would be lost. Give another folder.")
    result = run_folder.pick(run_folder.load(run_dir), case)
    if not trust_run:
        require_own(result.case, engine_is_replaced=bool(engine or engine_python))
    again = stored_case(result, engine, engine_python)
    raise typer.Exit(run_and_show([again], out, tuple(what_has_changed(result, again))).exit_code)
