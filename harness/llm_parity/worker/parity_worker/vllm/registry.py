"""Lets vLLM inspect a new architecture in a fork. By itself it starts another Python, which imports it all again."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

from ..forking import may_fork


def inspect_architectures_in_forks() -> None:
    from vllm.model_executor.models import registry

    if hasattr(registry, "_run_in_subprocess"):
        registry._run_in_subprocess = partial(_in_fork, registry._run_in_subprocess)


def _in_fork(usual_way: Callable[[Callable[[], Any]], Any], inspect: Callable[[], Any]) -> Any:
    """As with vLLM's own way, nothing that the architecture's import does reaches this process."""
    if not may_fork():
        return usual_way(inspect)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(target=lambda: sender.send(inspect()))
    fork.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return usual_way(inspect)  # So that a failure is vLLM's own, in its own words.
    finally:
        fork.join()
