"""Ctrl-C in a command that keeps what it has finished."""

import contextlib
from collections.abc import Iterator

import typer


@contextlib.contextmanager
def on_interrupt(advice: str) -> Iterator[None]:
    from llm_parity.report import terminal

    try:
        yield
    except KeyboardInterrupt:
        terminal.show(f"Interrupted. {advice}", stderr=True)
        raise typer.Exit(130) from None
