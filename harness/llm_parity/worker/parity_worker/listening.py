"""Takes the harness's calls in a server's API process, on a socket in a private folder. It adds no route."""

import contextlib
import os
import socketserver
import threading

from . import wire
from .errors import describe, is_own
from .messages import Raised, Reply, Returned
from .model import Model

SOCKET_VARIABLE = "PARITY_PROBE_SOCKET"


def listen(model: Model) -> None:
    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            reply: Reply
            try:
                reply = Returned(model.answer(wire.decode(self.rfile.readline())))
            except Exception as error:
                reply = Raised(describe(error), "worker" if is_own(error) else "engine", reusable=False)
            self.wfile.write(wire.encode(reply).encode())

    with contextlib.suppress(OSError):  # Of several API processes, the first has the socket.
        server = socketserver.UnixStreamServer(os.environ[SOCKET_VARIABLE], Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
