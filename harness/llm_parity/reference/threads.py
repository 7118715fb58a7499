"""How many cores the reference takes."""

import contextlib
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def on_one_core_until(are_free: Callable[[], bool]) -> Iterator[None]:
    """Compute on one thread while the engine works.

    Threads that share a core with the engine wait for each other, and are then slower than one alone.
    """
    usual = torch.get_num_threads()

    def widen(*call: object) -> None:
        if are_free():
            torch.set_num_threads(usual)
            hook.remove()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(widen)
    torch.set_num_threads(1)
    widen()
    try:
        yield
    finally:
        hook.remove()
        torch.set_num_threads(usual)
