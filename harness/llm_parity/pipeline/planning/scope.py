"""How much of a check to run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scope:
    """Searches leave out what their fault does not show in."""

    text: bool = True
    layers: bool = True
    weights: bool = True
    api: bool = True
    path: bool = True
    """The engine must take the scenario's path. A search changes the workload, and so need not keep to that."""
    explain: bool = True
    """Also what serves only a reader: logits per layer, the cost of quantising, likely causes."""
