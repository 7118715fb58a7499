"""The `parity` command. Commands import what they need when they run, so that --help is quick."""

import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer

from llm_parity import __version__
from llm_parity.cli import (
    bisect,
    cache,
    calibrate,
    check,
    compare,
    fuzz,
    history,
    inspect,
    judge,
    record,
    repair,
    report,
    rerun,
    run,
)
from llm_parity.errors import InputError, SetupError, describe

app = typer.Typer(
    help="Does the engine serve the model that transformers runs, and if not, where do they part?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    check.check,
    compare.compare,
    record.record,
    judge.judge,
    inspect.inspect,
    repair.repair,
    rerun.rerun,
    bisect.bisect,
    fuzz.fuzz,
    run.run,
    report.report,
    history.history,
    calibrate.calibrate,
):
    app.command()(command)
app.add_typer(cache.cache, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"llm-parity {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # To clean up as after Ctrl-C.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's text may be in any script, and a locale ASCII.
    gc.set_threshold(100_000)  # Importing torch and transformers makes a million lasting objects.
    # Huge pages save most of the time that torch takes to fill a new tensor. Engines get os.environ, so not this.
    os.putenv("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app(prog_name="parity")
    except Exception as error:
        from llm_parity.report.terminal import show

        expected = isinstance(error, (InputError, SetupError))
        if not expected and os.environ.get("PARITY_DEBUG"):
            raise
        # Never exit 1, which would tell a script that the engine is at fault.
        text = str(error) if expected else f"llm-parity failed: {describe(error)}. PARITY_DEBUG=1 shows where."
        show(f"error: {text}", "red", stderr=True)
        sys.exit(2 if isinstance(error, InputError) else 125)
