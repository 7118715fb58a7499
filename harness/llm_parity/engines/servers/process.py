"""A server that the harness has started, on a port that nothing else has."""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from llm_parity.engines.protocol import (
    Deployment,
    EngineFailure,
    all_errors_in_log,
    end_of_log,
    errors_in_log,
    how_it_ended,
)
from llm_parity.engines.servers.client import Client
from llm_parity.engines.servers.command import LOOPBACK
from llm_parity.records.finding import Verdict
from llm_parity.system import cache
from llm_parity.system.processes import Child

# As argparse, clap, llama.cpp and `python -m` begin their complaint about a command line.
_USAGE_ERROR = re.compile(
    r"^(\S+( \w+)?: )?error: (unrecognized arguments|argument -|unexpected argument|invalid value |the following )|"
    r"^error: invalid argument: -|^error while handling argument|^\S+: No module named",
    re.MULTILINE,
)
_SECONDS_TO_END = 15
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USAGE_STATS": "off"}
ON_LOOPBACK = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as spare:
        return int(spare.getsockname()[1])


@contextlib.contextmanager
def claimed(port: int) -> Iterator[bool]:
    """Keep other runs off a port, and say whether it is free. If not, requests would reach another server."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(cache.area("locks") / f"port-{port}.lock", timeout=0, thread_local=False))
            socket.create_server((LOOPBACK, port)).close()
            is_free = True
        except (Timeout, OSError):
            is_free = False
        yield is_free


class ServerProcess:
    def __init__(
        self,
        command: list[str],
        port: int,
        variables: dict[str, str],
        folder: str | None,
        deployment: Deployment,
        log: Path,
    ) -> None:
        """Start it, and wait until it is ready."""
        self.url, self._log = f"http://{LOOPBACK}:{port}", log
        self._client = Client(self.url, deployment.timeout)
        environment = {**os.environ, **QUIET, **ON_LOOPBACK, **variables}
        if deployment.gpus:
            environment |= {"CUDA_VISIBLE_DEVICES": ",".join(deployment.gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        with log.open("wb") as file:
            self._child = Child(command, stdout=file, stderr=subprocess.STDOUT, env=environment, cwd=folder)
        try:
            self._wait(deployment.timeout)
        except BaseException:
            self.stop()
            raise
        self._end_of_start_up = log.stat().st_size

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self._is_healthy():
            if (code := self._child.process.poll()) is not None:
                message = f"The server {how_it_ended(code, self._log)} before it was ready. {errors_in_log(self._log)}"
                verdict: Verdict = "inconclusive" if _USAGE_ERROR.search(end_of_log(self._log)) else "load-failed"
                raise EngineFailure.judged(verdict, message, all_errors_in_log(self._log))
            if time.monotonic() > deadline:
                raise EngineFailure("load-failed", f"The server was not ready in {timeout:g} s. Raise --timeout?")
            time.sleep(0.2)

    def _is_healthy(self) -> bool:
        """While it loads, a server refuses connections or answers 503."""
        return (self._client.status("/health") or 503) < 500

    def post_mortem(self) -> EngineFailure | None:
        """Return how it ended, or None while it runs. One whose engine has died takes a while to end."""
        if not self._is_healthy():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.process.wait(_SECONDS_TO_END)
        if (code := self._child.process.poll()) is None:
            return None
        log, start = self._log, self._end_of_start_up  # It has lived through the errors before that.
        message = f"The server {how_it_ended(code, log, start)}. {errors_in_log(log, start)}"
        return EngineFailure.judged("crashed", message, all_errors_in_log(log, start))

    def stop(self) -> None:
        self._child.stop()
        self._client.close()
