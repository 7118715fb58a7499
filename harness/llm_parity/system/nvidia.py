"""What nvidia-smi says. `make setup` runs this before anything is installed, so it uses the standard library alone."""

import re
import subprocess
import sys
from dataclasses import dataclass

WHEEL_CUDA = 13
"""The CUDA that vLLM's wheels on PyPI are linked against, from 0.27.1 to 0.32.0."""
_OLDEST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class Card:
    index: str
    uuid: str
    name: str


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    free: int
    total: int


def _ask(*arguments: str) -> str:
    """Run nvidia-smi. The result is empty where that is absent or fails: it prints its errors where its answers go."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _query(*fields: str) -> list[list[str]]:
    lines = _ask(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").splitlines()
    rows = [line.split(", ", len(fields) - 1) for line in lines]
    return [row for row in rows if len(row) == len(fields)]


def cards() -> list[Card]:
    return [Card(*row) for row in _query("index", "uuid", "name")]


def find_card(device: str, among: list[Card]) -> Card | None:
    """Find a device. CUDA takes an index, or the start of a UUID."""
    for card in among:
        if device == card.index or (device.startswith("GPU-") and card.uuid.startswith(device)):
            return card
    return None


def memory() -> dict[str, Memory]:
    """Return each card's memory, by index.

    A card that is split by MIG, or that shares the host's memory, gives no figures and is left out.
    """
    return {
        index: Memory(int(free) * 2**20, int(total) * 2**20)
        for index, free, total in _query("index", "memory.free", "memory.total")
        if free.isdigit() and total.isdigit()
    }


def driver_problem(cuda: int) -> str | None:
    """Return why code that was built for this major version of CUDA cannot run here, and the way out."""
    rows, oldest = _query("driver_version"), _OLDEST_DRIVER.get(cuda)
    driver = re.fullmatch(r"(\d+)\.[\d.]+", rows[0][0].strip()) if rows else None
    if not driver or oldest is None or int(driver[1]) >= oldest:
        return None
    # NVIDIA's forward compatibility package lets an older driver run a newer CUDA, and the banner then says so.
    banner = re.search(r"CUDA Version: (\d+)", _ask())
    if banner and int(banner[1]) >= cuda:
        return None
    return (
        f"The NVIDIA driver is {driver[0]}, and this vLLM is built for CUDA {cuda}, which needs {oldest} or newer. "
        "Upgrade the driver; or install a vLLM that is built for your CUDA in an environment of its own, and name "
        "that with --engine-python (for make: VLLM=none ENGINE_PYTHON=...); or set CUDA_VISIBLE_DEVICES to nothing, "
        "to run on the CPU."
    )


if __name__ == "__main__":
    sys.exit(driver_problem(WHEEL_CUDA))
