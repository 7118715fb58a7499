"""What this machine is, found without importing torch."""

import contextlib
import functools
import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from llm_parity.system import cache

_INSTRUCTION_SETS = ("amx_bf16", "avx512_bf16", "avx512f", "avx2", "bf16", "asimd")


@functools.cache
def gpus() -> dict[str, str]:
    """The names of the NVIDIA GPUs that this process may use, by their id for CUDA_VISIBLE_DEVICES."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [row for line in listing.splitlines() if len(row := line.split(", ", 2)) == 3]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not rows:
        return {index: name for index, _, name in rows}
    names = {key: name for index, uuid, name in rows for key in (index, uuid)}
    wanted = [key.strip() for key in visible.split(",")]
    return {key: names.get(key, rows[0][2]) for key in wanted if key in names or key.startswith(("GPU-", "MIG-"))}


def processor() -> str:
    """The CPU, with the instruction set that decides which kernels run."""
    try:
        info = Path("/proc/cpuinfo").read_text()
    except OSError:
        return platform.processor() or platform.machine()
    name = re.search(r"model name\s*: (.*)", info)
    words = set(info.split())
    best = next((flag for flag in _INSTRUCTION_SETS if flag in words), platform.machine())
    return f"{name[1] if name else platform.machine()} ({best})"


@contextlib.contextmanager
def reserve_gpus(count: int) -> Iterator[list[str]]:
    """Waits until `count` GPUs are free of every other run that shares the cache on this host."""
    if count > len(gpus()):
        raise ValueError(f"{count} GPUs are needed, and this machine has {len(gpus())}")
    while True:
        with contextlib.ExitStack() as locks:
            taken: list[str] = []
            for device in gpus():
                if len(taken) < count:
                    with contextlib.suppress(Timeout):
                        path = cache.area("locks") / f"gpu-{cache.digest(platform.node(), device)}"
                        locks.enter_context(FileLock(path, timeout=0))
                        taken.append(device)
            if len(taken) == count:
                yield taken
                return
        # All or none, so that two runs never wait for each other.
        time.sleep(0.2 + os.urandom(1)[0] / 512)
