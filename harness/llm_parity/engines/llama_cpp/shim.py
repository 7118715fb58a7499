"""Builds shim.c, and tells it what to record."""

import contextlib
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llm_parity.engines.lacking import COMPILER
from llm_parity.engines.protocol import ProbeFailure
from llm_parity.errors import SetupError
from llm_parity.system import cache, processes

_SOURCE = Path(__file__).with_name("shim.c")
_LIBRARY = "parity-shim.so"


@dataclass(frozen=True)
class Selector:
    """How the shim finds a tensor in each graph. `find` in shim.c has the rules."""

    rule: Literal["named", "stored", "queries", "output", "input", "norm-input", "indexes", "operator", "positions"]
    name: str


def built() -> Path:
    """Return the library. Raise ProbeFailure where there can be none."""
    if platform.system() != "Linux":
        raise ProbeFailure("the shim that reads llama.cpp's tensors is for Linux")
    return (
        cache.entry("engines", f"llama-shim-{cache.digest(_SOURCE.read_text(), platform.machine())}", _build) / _LIBRARY
    )


def _build(folder: Path) -> None:
    if (compiler := shutil.which(os.environ.get("CC") or "cc")) is None:
        raise ProbeFailure(f"the shim that reads llama.cpp's tensors needs a C compiler. {COMPILER.rstrip('.')}")
    try:
        command = [compiler, "-O2", "-shared", "-fPIC", str(_SOURCE), "-o", str(folder / _LIBRARY), "-ldl"]
        code, output = processes.run(command, timeout=120)
    except SetupError as error:
        code, output = 1, str(error)
    if code:
        raise ProbeFailure(f"the shim that reads llama.cpp's tensors does not compile: {output.strip()[-200:]}")


class Shim:
    def __init__(self, library: Path, scratch: Path) -> None:
        self._library, self._taps = library, scratch / "taps"

    def variables(self, given: dict[str, str]) -> dict[str, str]:
        preloaded = (os.environ | given).get("LD_PRELOAD", "")
        return given | {"LD_PRELOAD": f"{preloaded} {self._library}".strip(), "PARITY_TAPS": str(self._taps)}

    @contextlib.contextmanager
    def recording(self, selectors: list[Selector], folder: Path) -> Iterator[None]:
        self._taps.write_text("\n".join([str(folder), *(f"{one.rule} {one.name}" for one in selectors), ""]))
        try:
            yield
        finally:
            self._taps.unlink()
