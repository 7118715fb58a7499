"""Reads the serve command that it gets as JSON on its input, and prints the reply."""

import json
import sys

from parity_worker import wire
from parity_worker.errors import BadArgumentError, describe
from parity_worker.messages import Raised, Reply, Returned
from parity_worker.vllm.serve_arguments import read

if __name__ == "__main__":
    reply: Reply
    try:
        reply = Returned(read(**json.load(sys.stdin)))
    except BadArgumentError as error:
        reply = Raised(str(error), "arguments", reusable=False)
    except Exception as error:
        reply = Raised(describe(error), "worker", reusable=False)
    print(wire.LINE_MARK.decode() + wire.encode(reply))
