"""What this machine is, found without importing torch, and the sharing of its GPUs."""

import contextlib
import functools
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from llm_parity.errors import SetupError
from llm_parity.system import cache, nvidia

_INSTRUCTION_SETS = ("amx_bf16", "avx512_bf16", "avx512f", "avx2", "bf16", "asimd")
_SETTLING_SECONDS = 5  # The driver frees an engine's memory a moment after the engine has gone.


@dataclass(frozen=True)
class GpuNeed:
    count: int
    bytes_each: int = 0
    share: float = 0.0
    """The part of each GPU's memory that the engine wants to find free, however small the model."""
    among: tuple[str, ...] | None = None
    """The GPUs that the user named for the engine."""

    @property
    def candidates(self) -> list[str]:
        return list(gpus() if self.among is None else self.among)

    def bytes_on(self, memory: nvidia.Memory) -> int:
        return max(self.bytes_each, int(self.share * memory.total))


@functools.cache
def gpus() -> dict[str, str]:
    """Return the names of the NVIDIA GPUs that this process may use, by their id for CUDA_VISIBLE_DEVICES."""
    cards, visible = nvidia.cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not cards:
        return {card.index: card.name for card in cards}
    names = {}
    for device in map(str.strip, visible.split(",")):
        card = cards[0] if device.startswith("MIG-") else nvidia.find_card(device, cards)
        if card is None:
            break  # CUDA too ignores all that follows an id which it does not know.
        names[device] = card.name
    return names


def processor() -> str:
    """Return the CPU, with the instruction set that decides which kernels run."""
    try:
        info = Path("/proc/cpuinfo").read_text()
    except OSError:
        return platform.processor() or platform.machine()
    name = re.search(r"model name\s*: (.*)", info)
    words = set(info.split())
    best = next((flag for flag in _INSTRUCTION_SETS if flag in words), platform.machine())
    return f"{name[1] if name else platform.machine()} ({best})"


def has_gpu_or_avx512() -> bool:
    """Return whether the 4-bit kernels can run.

    `processor` names only the best set, and every CPU with AMX has AVX-512 too.
    """
    return bool(gpus() or re.search(r"\((avx512|amx)\w*\)$", processor()))


def _memory_of(devices: list[str]) -> dict[str, nvidia.Memory]:
    """Return the memory of the devices that tell it."""
    cards, memory = nvidia.cards(), nvidia.memory()
    by_device = {device: nvidia.find_card(device, cards) for device in devices}
    return {device: memory[card.index] for device, card in by_device.items() if card and card.index in memory}


def too_few_gpus(need: GpuNeed) -> str | None:
    """Return why this machine could not meet the need even if it were idle."""
    if need.count > len(need.candidates):
        return f"It needs {need.count} GPUs, and this machine has {len(need.candidates)}."
    small = [memory.total for memory in _memory_of(need.candidates).values() if memory.total < need.bytes_each]
    if need.count > len(need.candidates) - len(small):
        return (
            f"It needs {need.bytes_each / 2**30:.1f} GiB on a GPU, and those here have {max(small) / 2**30:.1f} GiB. "
            "Use a larger GPU, or spread the model with --engine-arg tensor_parallel_size=N."
        )
    return None


def require_free_gpus(need: GpuNeed) -> None:
    """Raise SetupError unless enough GPUs are free.

    GPUs that another run has reserved count as free, since that run will give them back.
    """
    with contextlib.ExitStack() as locks:
        _try_to_reserve(need, (), locks)


@contextlib.contextmanager
def reserve_gpus(need: GpuNeed, preferred: Sequence[str] = ()) -> Iterator[list[str]]:
    """Wait until enough GPUs are free of other runs that share the cache on this host, and takes the emptiest."""
    while True:
        with contextlib.ExitStack() as locks:
            if taken := _try_to_reserve(need, preferred, locks):
                yield taken
                return
        # All or none, so that two runs never wait for each other.
        time.sleep(0.2 + os.urandom(1)[0] / 512)


def _try_to_reserve(need: GpuNeed, preferred: Sequence[str], locks: contextlib.ExitStack) -> list[str] | None:
    """Return None where it is worth waiting. Raises SetupError where other jobs have filled the GPUs."""
    if reason := too_few_gpus(need):
        raise SetupError(reason)
    held = _lock_all_that_are_free(need.candidates, locks)
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        memory = _memory_of(list(held))
        full = {device: room for device, room in memory.items() if room.free < need.bytes_on(room)}
        if len(need.candidates) - len(full) >= need.count:
            break
        if time.monotonic() > deadline:
            device, room = max(full.items(), key=lambda item: item[1].free)
            raise SetupError(
                f"Other processes have filled the GPUs: GPU {device} has {room.free / 2**30:.1f} GiB free, and the "
                f"case needs {need.bytes_on(room) / 2**30:.1f} GiB. `nvidia-smi` lists them. Stop them, or wait."
            )
        time.sleep(0.5)
    usable = [device for device in held if device not in full]
    usable.sort(key=lambda device: (device not in preferred, -memory[device].free if device in memory else 0))
    if len(usable) < need.count:
        return None
    taken = [device for device in held if device in usable[: need.count]]
    for device in held.keys() - set(taken):
        held[device].release()
    return taken


def _lock_all_that_are_free(devices: list[str], locks: contextlib.ExitStack) -> dict[str, FileLock]:
    cards, held = nvidia.cards(), {}
    for device in devices:
        card = nvidia.find_card(device, cards)  # One run may call a GPU by its index, and another by its UUID.
        name = f"gpu-{cache.digest(platform.node(), card.uuid if card else device)}"
        with contextlib.suppress(Timeout):
            held[device] = locks.enter_context(FileLock(cache.area("locks") / name, timeout=0, thread_local=False))
    return held
