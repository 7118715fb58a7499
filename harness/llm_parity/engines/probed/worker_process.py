"""The harness's end of the worker: one JSON line out, one JSON line back."""

import os
import select
import subprocess
import time
from pathlib import Path
from typing import Any

from llm_parity.engines.protocol import EngineFailure, all_errors_in_log, errors_in_log, how_it_ended
from llm_parity.records.finding import Verdict
from llm_parity.system.processes import Child
from llm_parity.worker.parity_worker import wire
from llm_parity.worker.parity_worker.messages import Exited, Greeting, Reply, Returned

_SCRIPT = Path(__file__).parents[2] / "worker" / "parity_main.py"


class WorkerProcess:
    def __init__(self, engine: str, python: str, environment: dict[str, str], log: Path) -> None:
        self._engine, self._log, self._unread = engine, log, bytearray()
        self._greeting: Greeting | None = None
        self.alive = True
        with log.open("ab") as errors:
            self._child = Child(
                [python, str(_SCRIPT), engine.lower()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
            )

    def greeting(self, timeout: float) -> Greeting:
        """Wait until the engine is imported."""
        if self._greeting is None:
            try:
                self._greeting = self._receive(f"importing {self._engine}", "inconclusive", timeout, log_start=0)
            except EngineFailure as failure:
                self.stop()
                raise EngineFailure("inconclusive", f"{failure} Check --engine-python.") from None
        return self._greeting

    def call(self, call: wire.Call[wire.Result], doing: str, on_failure: Verdict, timeout: float) -> wire.Result:
        pipe, log_start = self._child.process.stdin, self._log.stat().st_size
        assert pipe is not None
        try:
            pipe.write(wire.encode(call).encode() + b"\n")
            pipe.flush()
        except (BrokenPipeError, ValueError):
            pass  # Receiving says how it died.
        return self._receive(doing, on_failure, timeout, log_start)

    def _receive(self, doing: str, on_failure: Verdict, timeout: float, log_start: int) -> Any:
        try:
            reply = self._next_reply(time.monotonic() + timeout)
        except TimeoutError:
            self.stop()
            message = f"The engine hung while {doing}: no answer in {timeout:g} s. If it is only slow, raise --timeout."
            raise EngineFailure(on_failure, message, ending="hung") from None
        except BaseException:
            self.stop()
            raise
        if isinstance(reply, Returned):
            return reply.value
        if isinstance(reply, Exited):
            self.stop()
            how = how_it_ended(reply.code, self._log, log_start)
            message = f"The engine {how} while {doing}. {errors_in_log(self._log, log_start)}"
            raise EngineFailure.judged(on_failure, message, all_errors_in_log(self._log, log_start))
        cause = errors_in_log(self._log, log_start) if reply.remote else ""
        message = f"The engine failed while {doing}: {reply.error} {cause.replace(reply.error, '')}".strip()
        if not reply.reusable:
            self.stop()
        if reply.whose == "arguments":
            raise EngineFailure("inconclusive", message)
        if reply.whose == "worker":
            raise EngineFailure.of_own_code(doing, reply.error)
        raise EngineFailure.judged(on_failure, message, all_errors_in_log(self._log, log_start))

    def _next_reply(self, deadline: float) -> Reply:
        process = self._child.process
        assert process.stdout is not None
        searched = 0  # A reply may have hundreds of megabytes.
        while True:
            while b"\n" in self._unread[searched:]:
                searched = 0
                line, _, self._unread = self._unread.partition(b"\n")
                if wire.LINE_MARK in line:
                    return wire.decode(line.partition(wire.LINE_MARK)[2])
            if time.monotonic() > deadline:
                raise TimeoutError
            ready = self.alive and select.select([process.stdout], [], [], 0.5)[0]
            chunk = os.read(process.stdout.fileno(), 1 << 20) if ready else b""
            searched = len(self._unread)
            self._unread += chunk
            if not chunk and process.poll() is not None:
                return Exited(process.returncode)
            if ready and not chunk:
                time.sleep(0.05)

    def stop(self) -> None:
        self.alive = False
        self._child.stop(grace=1)
