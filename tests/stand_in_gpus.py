"""A stand-in for nvidia-smi. It shows how the harness plans for GPUs, and nothing about kernels."""

import json
import os
import sys

from llm_parity.system import hardware

_PROGRAM = """
import json, sys
from pathlib import Path
machine = json.loads(Path(__file__).with_suffix(".json").read_text())
if machine["fails"]:
    print("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. Is the GPU there?")
    sys.exit(9)
query = [argument.partition("=")[2].split(",") for argument in sys.argv if argument.startswith("--query-gpu=")]
for card in machine["cards"]:
    if query:
        print(", ".join(str(card[field]) for field in query[0]))
    elif "-L" in sys.argv:
        print(f"GPU {card['index']}: {card['name']} (UUID: {card['uuid']})")
    else:
        print(f"| Driver Version: {card['driver_version']}   CUDA Version: {machine['cuda']} |")
"""


class StandInGpus:
    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        self.folder = folder
        (folder / "nvidia-smi").write_text(f"#!{sys.executable} -IS\n{_PROGRAM}")
        (folder / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(hardware, "gpus", hardware.gpus.__wrapped__)
        monkeypatch.setattr(hardware, "_SETTLING_SECONDS", 0)
        self.set(80)

    def set(self, *free_gib, total_gib=80, driver="580.65.06", cuda="13.0", fails=False):
        """One GPU for each figure. None is for one that tells no memory, as under MIG."""
        cards = [
            {
                "index": index,
                "uuid": f"GPU-{index}abc",
                "name": "NVIDIA H100",
                "driver_version": driver,
                "memory.free": "[N/A]" if free is None else int(free * 1024),
                "memory.total": "[N/A]" if free is None else int(total_gib * 1024),
            }
            for index, free in enumerate(free_gib)
        ]
        (self.folder / "nvidia-smi.json").write_text(json.dumps({"cards": cards, "cuda": cuda, "fails": fails}))
