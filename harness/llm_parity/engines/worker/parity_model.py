"""What the worker can be asked about a loaded model, whichever engine has it."""

from __future__ import annotations

from typing import Any

from parity_identity import hash_arguments

TOP = 20
SHORT_PROMPT = [1, 2, 3]


class Model:
    has_workers = False
    """It has processes of its own, which must be shut down."""

    def on_ranks(self, name: str, **arguments: Any) -> list[Any]:
        raise NotImplementedError

    def steer_recorder(self, name: str, **arguments: Any) -> None:
        if reply := next(filter(None, self.on_ranks(name, **arguments)), None):
            raise RuntimeError(reply["problem"])

    def run_one_step(self) -> None:
        raise NotImplementedError

    def activate(self, adapter: int | None) -> None:
        """So that the probes find its weights."""
        raise NotImplementedError

    def shut_down(self) -> None:
        """Ends what would outlast this process."""

    @staticmethod
    def hash_arguments(arguments: dict[str, Any]) -> dict[str, str]:
        return hash_arguments(arguments)

    def tree(self, tensors: list[str]) -> Any:
        return self.on_ranks("tree", tensors=tensors)[0]

    def survey(self, taps: list[dict[str, Any]]) -> Any:
        if problem := next(filter(None, self.on_ranks("survey", taps=taps)), None):
            return problem
        self.run_one_step()
        return self.on_ranks("finish")[0]

    def internals(self, adapter: int | None, **arguments: Any) -> list[Any]:
        self.activate(adapter)
        return self.on_ranks("internals", adapter=adapter, **arguments)
