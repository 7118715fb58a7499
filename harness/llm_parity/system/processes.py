"""Child processes and temporary folders that go when the harness goes, even if it is killed."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm_parity.errors import SetupError


class _DeathWatch:
    """Runs a shell snippet when this process dies: the kernel then closes the pipe that the shell waits on."""

    def __init__(self, snippet: str, argument: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; {snippet}", "parity-watch", argument],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cancel(self) -> None:
        self._shell.kill()
        self._shell.communicate()


class Child:
    """A process group that cannot outlive the harness."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        options.setdefault("stdin", subprocess.DEVNULL)
        try:
            self.process = subprocess.Popen(list(command), start_new_session=True, **options)
        except OSError as error:
            raise SetupError(f"Cannot start {command[0]}: {error.strerror}.") from None
        # TERM comes first, since `docker run` passes it on to its container and cannot pass on KILL.
        self._watch: _DeathWatch | None = _DeathWatch(
            'kill -TERM "-$1" && sleep 1 && kill -KILL "-$1"', str(self.process.pid)
        )

    def stop(self, grace: float = 5) -> None:
        if self._watch is None:
            return
        self._signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self._signal(signal.SIGKILL)
        self.process.wait()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        self._watch.cancel()
        self._watch = None

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


def run(command: Sequence[str], timeout: float, text: str | None = None, **options: Any) -> tuple[int, str]:
    """Return the exit code and the output of a command. It gets `text` on its input."""
    options |= {} if text is None else {"stdin": subprocess.PIPE}
    child = Child(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    try:
        output, _ = child.process.communicate(text.encode() if text else None, timeout)
        return child.process.returncode, output.decode(errors="replace")
    except subprocess.TimeoutExpired:
        raise SetupError(f"{Path(command[0]).name} did not finish within {timeout:g} s.") from None
    finally:
        child.stop()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = " (often for lack of memory)" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


@contextlib.contextmanager
def temporary_folder(parent: Path, prefix: str = "") -> Iterator[Path]:
    folder = parent.absolute() / f"{prefix}{os.getpid()}-{os.urandom(4).hex()}"
    watch = _DeathWatch('rm -rf -- "$1"; sleep 2; rm -rf -- "$1"', str(folder))
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        watch.cancel()
