"""The probes of one rank. They are called by name, so that nothing is pickled."""

from __future__ import annotations

import traceback
from typing import Any


class Probes:
    """vLLM mixes this into each of its ranks."""

    _parity_sink: Any

    def parity_host(self) -> Any:
        from parity_vllm_host import VllmHost

        return VllmHost(self)

    def parity_call(self, name: str, arguments: dict[str, Any]) -> Any:
        import torch
        from parity_errors import in_words
        from parity_internals import probe_internals
        from parity_recorder import Recorder
        from parity_survey import Survey, tree

        sinks, questions = {"record": Recorder, "survey": Survey}, {"tree": tree, "internals": probe_internals}
        try:
            with torch.inference_mode():
                if name in questions:
                    return questions[name](self.parity_host(), **arguments) or {}
                if name not in sinks:
                    return getattr(self._parity_sink, name)(**arguments)
                self._parity_sink = None
                self._parity_sink = sinks[name](self.parity_host(), **arguments)
                return None
        except Exception as error:  # Raised from here, it would pass for the engine's.
            traceback.print_exc()
            return {"problem": in_words(error)}
