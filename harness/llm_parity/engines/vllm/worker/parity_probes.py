"""Mixed into each of vLLM's ranks, so that probes can be called by name and nothing is pickled."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any


class Probes:
    rank: int
    model_runner: Any

    def parity_call(self, name: str, arguments: dict[str, Any]) -> str | None:
        import torch
        from parity_internals import probe_internals
        from parity_recorder import Recorder

        with torch.inference_mode():
            if name == "start":
                self._parity_recorder = Recorder(self.model_runner, self.rank, **arguments)
            elif name == "internals":
                try:
                    probe_internals(self.model_runner, self.rank, Path(arguments["folder"]), arguments["positions"])
                except Exception as error:  # A probe that does not fit this vLLM is no fault of the engine's.
                    traceback.print_exc()
                    return repr(error)
            else:
                getattr(self._parity_recorder, name)(**arguments)
        return None
