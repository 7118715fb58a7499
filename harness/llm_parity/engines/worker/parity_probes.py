"""The probes of one rank. They are called by name, so that nothing is pickled."""

from __future__ import annotations

import traceback
from typing import Any


class Probes:
    """vLLM mixes this into each of its ranks."""

    def parity_host(self) -> Any:
        from parity_vllm_host import VllmHost

        return VllmHost(self)

    def parity_call(self, name: str, arguments: dict[str, Any]) -> Any:
        import torch
        from parity_internals import probe_internals
        from parity_recorder import Recorder
        from parity_survey import Survey, tree

        sinks, questions = {"record": Recorder, "survey": Survey}, {"tree": tree, "internals": probe_internals}
        with torch.inference_mode():
            if name in sinks:
                self._parity_sink = sinks[name](self.parity_host(), **arguments)
                return None
            if name not in questions:
                return getattr(self._parity_sink, name)(**arguments)
            try:
                return questions[name](self.parity_host(), **arguments) or {}
            except Exception as error:  # A probe that does not fit this engine is no fault of the engine's.
                traceback.print_exc()
                return {"problem": repr(error)}
