"""`parity calibrate`."""

from typing import Annotated, Any

import typer

from llm_parity.cli import options as o
from llm_parity.cli.check import check


@o.with_options_of(check, *o.FOR_THE_ENGINE, "format", "dtype", "scenario", "max_tokens")
def calibrate(
    model: Annotated[
        str, typer.Argument(help="A model that this engine is known to serve well.", metavar="MODEL")
    ] = "HuggingFaceTB/SmolLM2-135M",
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the default limits.")] = False,
    **shared: Any,
) -> None:
    """Measure the healthy margin on this hardware, and store it for later runs. Exits 1 on a faulty engine."""
    arguments = o.given(shared)
    from llm_parity.checks.limits import Limits
    from llm_parity.pipeline import calibration
    from llm_parity.pipeline.planning.cases import plan
    from llm_parity.pipeline.planning.options import Options
    from llm_parity.pipeline.run import run_cases
    from llm_parity.pipeline.run_writer import new_report
    from llm_parity.pipeline.session import Session
    from llm_parity.report import diagnosis, terminal

    if reset:
        calibration.path().unlink(missing_ok=True)
        terminal.show("Later runs use the default limits.")
        return
    usual: dict[str, Any] = {"dtype": "bfloat16,float16,float32", "scenario": "plain,long,chunked-prefill"}
    cases = plan(model, Options(**usual | arguments))
    with terminal.Progress() as progress, Session(progress.say) as session:
        session.limits = calibration.widest()
        report = run_cases(session, cases, new_report("calibration", []), None, progress.result)
    passed = [case for case in report.cases if case.verdict == "pass"]
    if unhealthy := [case for case in report.cases if not passed or case.verdict not in ("pass", "unsupported")]:
        terminal.show(diagnosis.diagnosis(unhealthy[0]))
        terminal.show("This does not pass even within the widest limits, so nothing was stored.", "red")
        raise typer.Exit(report.exit_code)
    stored = calibration.store(passed, report.started)
    rows = (
        [name, f"{peak:.2f}", f"{getattr(Limits(), name):g}", f"{getattr(calibration.limits_of(stored), name):.3g}"]
        for name, peak in stored.peaks.items()
    )
    terminal.show_table(("score", "healthy peak", "default limit", "limit here"), rows)
    terminal.show(f"Stored in {calibration.path()}. Later runs on {stored.hardware} use it, and say so.")
