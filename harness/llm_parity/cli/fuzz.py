"""`parity fuzz`."""

from typing import Annotated

import typer

from llm_parity.cli import options as o
from llm_parity.errors import InputError


def fuzz(
    model: o.Model,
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
    seed: Annotated[int, typer.Option(help="The same seed draws the same examples.", metavar="N")] = 0,
    examples: Annotated[int, typer.Option(help="How many workloads to draw.", metavar="N", min=1)] = 100,
    out: o.Out = None,
) -> None:
    """Look for faults that no fixed prompt shows. A failure is shrunk, and written as an ordinary run folder."""
    arguments = o.given(locals())
    from llm_parity.fuzz.run import fuzz_cases
    from llm_parity.report import terminal
    from llm_parity.runner.options import Options, names
    from llm_parity.runner.plan import plan
    from llm_parity.runner.recording import default_folder, new_report
    from llm_parity.runner.session import Session

    if set(names(scenario or ())) - {"plain", "compiled"}:
        raise InputError("fuzz draws its own workloads, so --scenario takes only plain or compiled.")
    cases = plan(model, Options(**{"scenario": "plain", **arguments}), mix_adapters=True)
    report = new_report(f"fuzz, seed {seed}", [])
    folder = out or default_folder(report)
    with terminal.Progress() as progress, Session(progress.say_briefly) as session:
        report = fuzz_cases(session, cases, seed, examples, report, folder)
    terminal.show_report(report, folder)
    raise typer.Exit(report.exit_code)
