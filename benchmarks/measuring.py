"""Wall time and peak memory of a command, and tables of them."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import psutil

from llm_parity.pipeline.machine import this_machine
from llm_parity.system.processes import Child

PARITY = (sys.executable, "-m", "llm_parity")
ROUNDS = 3
_LIMIT_SECONDS = 3600


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    """Of the command and all its children together, with shared pages counted once."""
    own_gigabytes: float
    """The peak resident size of the command's own process."""


def measure(command: Sequence[object], interval: float = 1, exit_code: int = 0, **environment: str) -> Cost:
    started, total, own = time.monotonic(), 0, 0
    with tempfile.TemporaryFile() as log:
        child = Child(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, env=os.environ | environment)
        try:
            while child.process.poll() is None and time.monotonic() - started < _LIMIT_SECONDS:
                with contextlib.suppress(psutil.Error, OSError, StopIteration):
                    root = psutil.Process(child.process.pid)
                    total = max(
                        total, sum(one.memory_full_info().pss for one in (root, *root.children(recursive=True)))
                    )
                    with open(f"/proc/{root.pid}/status") as status:
                        own = 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(interval)
            seconds = time.monotonic() - started
        finally:
            child.stop()
        log.seek(0)
        if child.process.returncode != exit_code:
            raise SystemExit(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    print(f"{seconds:7.1f} s {total / 1e9:5.1f} GB  {' '.join(map(str, command[2:]))}", flush=True)
    return Cost(seconds, total / 1e9, own / 1e9)


def spread(values: Sequence[float], digits: int) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    lines = "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
    return f"{lines}\n\n{note}".strip()


def hardware() -> str:
    machine = this_machine()
    return f"Measured on {machine.cores} cores of {machine.cpu}, with {', '.join(machine.gpus) or 'no GPU'}."
