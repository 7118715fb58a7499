"""Reads a serve command of the engine that the first argument names, from JSON on its input. Prints the reply."""

import importlib
import json
import sys

from parity_worker import wire
from parity_worker.errors import BadArgumentError, describe
from parity_worker.messages import Raised, Reply, Returned

if __name__ == "__main__":
    reply: Reply
    try:
        read = importlib.import_module(f"parity_worker.{sys.argv[1]}.serve_arguments").read
        reply = Returned(read(**json.load(sys.stdin)))
    except BadArgumentError as error:
        reply = Raised(str(error), "arguments", reusable=False)
    except Exception as error:
        reply = Raised(describe(error), "worker", reusable=False)
    print(wire.LINE_MARK.decode() + wire.encode(reply))
