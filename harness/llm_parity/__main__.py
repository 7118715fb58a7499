"""The program `parity`."""

import atexit
import contextlib
import os
import sys


def run() -> None:
    """With torch imported, Python's own teardown takes seconds. So end once all other exit handlers have run."""
    codes: list[int] = []

    def end() -> None:
        for code in codes:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            os._exit(code)

    atexit.register(end)  # The first to be registered is the last to run.
    from llm_parity.cli.main import main

    try:
        main()
    except SystemExit as stop:
        codes += [stop.code] if isinstance(stop.code, int) else []
        raise


if __name__ == "__main__":
    run()
