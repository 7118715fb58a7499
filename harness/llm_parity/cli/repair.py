"""`parity repair`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from llm_parity.cli import options as o


def repair(
    path: Annotated[str, typer.Argument(help="A checkpoint or adapter. It is never changed.", metavar="PATH")],
    out: Annotated[Path, typer.Option(help="A new folder for the copy.", metavar="DIR")],
    base: o.Base = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter even where less would do.")] = False,
    merge_into: Annotated[
        str | None, typer.Option(help="For QLoRA: original or dequantised. Implies --merge.", metavar="BASE")
    ] = None,
    trust_remote_code: o.Trust = False,
    lora_alpha: Annotated[
        float | None, o.option("For a PEFT model's whole state, which does not record it.", "N")
    ] = None,
) -> None:
    """Write a fixed copy, and verify it on the reference. Exits 1 where no copy can keep the model's behaviour."""
    from llm_parity.repair import copy
    from llm_parity.repair.outcome import RefusedError
    from llm_parity.report import terminal

    try:
        with terminal.Progress() as progress:
            done = copy.repair(path, out, base, merge, merge_into, trust_remote_code, progress.say, lora_alpha)
    except RefusedError as refusal:
        terminal.show(f"Refused, and nothing was written. {refusal}", "red", stderr=True)
        raise typer.Exit(1) from None
    again = ["parity", "check", str(out), *(["--trust-remote-code"] if trust_remote_code else [])]
    terminal.show("\n".join([*done.changes, done.verification, f"Wrote {out}.", f"Next: {shlex.join(again)}"]))
