"""The worker's loop: it imports the engine once, then forks a clean process for each model."""

import gc
import importlib
import os
import sys
import traceback
from dataclasses import replace
from typing import Any

from . import wire
from .errors import BadArgumentError, describe, is_own
from .forking import may_fork
from .identity import hash_arguments, inherited_variables
from .messages import Exited, HashArguments, Raised, Reply, Returned, Unload
from .model import Model


class Channel:
    """One message on each line. It is unbuffered, since parent and fork take turns on the same pipes."""

    def __init__(self) -> None:
        self._in, self._out = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def receive(self) -> wire.Call[Any] | None:
        """Return None once the harness has closed the pipe."""
        data = bytearray()
        while not data.endswith(b"\n"):
            chunk = os.read(self._in, 1 << 20)
            if not chunk:
                return None
            data += chunk
        return wire.decode(data)

    def send(self, reply: Reply) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        data = memoryview(wire.LINE_MARK + wire.encode(reply).encode() + b"\n")
        while data:
            data = data[os.write(self._out, data) :]


def _raised(error: BaseException, reusable: bool, remote: bool = False) -> Raised:
    traceback.print_exc()
    if isinstance(error, BadArgumentError):
        return Raised(describe(error), "arguments", reusable, remote)
    return Raised(describe(error), "worker" if is_own(error) else "engine", reusable, remote)


def _serve(model: Model, channel: Channel, call: wire.Call[Any] | None, forked: bool) -> Reply:
    """Answer calls on one model. Return the last reply, which is sent once this process is gone."""
    while call is not None and not isinstance(call, Unload):
        try:
            channel.send(Returned(model.answer(call)))
        except Exception as error:
            return _raised(error, reusable=forked and not model.has_workers, remote=model.has_workers)
        call = channel.receive()
    model.shut_down()
    return Returned(forked and not model.has_workers)


def _serve_in_fork(model_class: type[Model], channel: Channel, call: wire.Call[Any]) -> Reply:
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            model = model_class()  # It lives until the process ends: vLLM takes seconds to free it.
            os.write(write_end, wire.encode(_serve(model, channel, call, forked=True)).encode())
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
        last_reply = pipe.read()
    return wire.decode(last_reply) if last_reply else Exited(code)


def main(engine: str) -> None:
    channel = Channel()
    try:
        variables = inherited_variables()  # Before the engine sets any of its own.
        gc.disable()  # The import makes a million lasting objects, and collecting among them costs seconds.
        greeting, model_class = importlib.import_module(f".{engine}.model", __package__).preload()
        gc.freeze()
        gc.enable()
        channel.send(Returned(replace(greeting, inherited=variables)))
    except Exception as error:
        channel.send(_raised(error, reusable=False))
        return
    while (call := channel.receive()) is not None:
        if isinstance(call, HashArguments):
            channel.send(Returned(hash_arguments(call.arguments)))
        elif may_fork():
            channel.send(_serve_in_fork(model_class, channel, call))
        else:
            channel.send(_serve(model_class(), channel, call, forked=False))
            return
