"""The worker: imports the engine once, then forks a clean process for each model. It speaks JSON lines."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
import traceback
from typing import Any

from parity_errors import BadArgumentError, in_words, is_own
from parity_forking import may_fork
from parity_identity import inherited_variables
from parity_model import Model
from parity_toolchain import put_own_programs_on_path

_MARK = b"\x1eparity "


class Channel:
    """Unbuffered, since parent and fork take turns on the same pipes."""

    def __init__(self) -> None:
        self._in, self._out = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def receive(self) -> dict[str, Any] | None:
        data = bytearray()
        while not data.endswith(b"\n"):
            chunk = os.read(self._in, 1 << 20)
            if not chunk:
                return None
            data += chunk
        return dict(json.loads(data))

    def send(self, **reply: Any) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        data = memoryview(_MARK + json.dumps(reply, default=str).encode() + b"\n")
        while data:
            data = data[os.write(self._out, data) :]


def failure(error: BaseException, reusable: bool, remote: bool = False) -> dict[str, Any]:
    traceback.print_exc()
    whose = "arguments" if isinstance(error, BadArgumentError) else "worker" if is_own(error) else "engine"
    return {"error": in_words(error), "reusable": reusable, "remote": remote, "whose": whose}


def serve(model: Model, channel: Channel, request: dict[str, Any] | None, forked: bool) -> dict[str, Any]:
    """Answers calls on one model. Returns the last reply, which is sent once this process is gone."""
    while request is not None and request["call"] != "unload":
        try:
            channel.send(result=getattr(model, request["call"])(**request["arguments"]))
        except Exception as error:
            return failure(error, reusable=forked and not model.has_workers, remote=model.has_workers)
        request = channel.receive()
    model.shut_down()
    return {"result": {"reusable": forked and not model.has_workers}}


def serve_in_fork(engine: Any, channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            model = engine.Loaded()  # It lives until the process ends: vLLM takes seconds to free it.
            os.write(write_end, json.dumps(serve(model, channel, request, forked=True)).encode())
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
        except SystemExit as stop:
            os._exit(stop.code if isinstance(stop.code, int) else 1)
        finally:
            os._exit(1)
    os.close(write_end)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.set_blocking(read_end, False)
    with os.fdopen(read_end, "rb") as pipe:
        last = pipe.read()
    return dict(json.loads(last)) if last else {"exit": code}


def main() -> None:
    channel = Channel()
    put_own_programs_on_path()
    try:
        variables = inherited_variables()  # Before the engine sets any of its own.
        gc.disable()  # The import makes a million lasting objects, and collecting among them costs seconds.
        engine = importlib.import_module(f"parity_{sys.argv[1]}")
        identity = engine.preload()
        gc.freeze()
        gc.enable()
        channel.send(result=identity | {"inherited": variables})
    except Exception as error:
        channel.send(**failure(error, reusable=False))
        return
    while (request := channel.receive()) is not None:
        if request["call"] == "hash_arguments":  # It needs no model.
            channel.send(result=Model.hash_arguments(**request["arguments"]))
            continue
        if not may_fork():
            channel.send(**serve(engine.Loaded(), channel, request, forked=False))
            return
        channel.send(**serve_in_fork(engine, channel, request))


if __name__ == "__main__":
    main()
