"""The hardware and the library versions that a report records."""

import functools
import platform
from importlib.metadata import version

import psutil

from llm_parity import __version__
from llm_parity.records.report import Hardware
from llm_parity.system import hardware


@functools.cache
def this_machine() -> Hardware:
    return Hardware(
        cpu=hardware.processor(),
        cores=psutil.cpu_count() or 1,
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        gpus=tuple(hardware.gpus().values()),
        system=f"{platform.system()} {platform.machine()}",
    )


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "peft", "bitsandbytes")}
    return {"llm-parity": __version__, "python": platform.python_version(), **libraries}
