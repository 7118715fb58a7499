"""How a repair ends."""

from dataclasses import dataclass


class RefusedError(Exception):
    """No copy can keep the model's behaviour. The message says why."""


@dataclass(frozen=True)
class Repaired:
    changes: list[str]
    verification: str
