"""What the tokens of one request show of a server's sampler."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SamplerMeasurement:
    tokens: int = 0
    """How many were judged."""
    why_not: str = ""
    holds: bool = True
    conventions: tuple[str, ...] = ()
    """It holds only by these."""
    built_in: bool = False
    """It holds only with the engine's built-in defaults."""
    shown: tuple[str, ...] = ()
    """The parameters that were seen to act: the tokens are far less likely without each."""
    acts_as: dict[str, Any] = field(default_factory=dict)
    """Where it does not hold: each parameter whose change alone accounts for the tokens, with that value."""
    ruled_out: tuple[int, int] | None = None
    """The first token that cannot have been drawn, and its place."""
