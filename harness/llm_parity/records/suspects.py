"""Suspects: ways in which an engine might compute otherwise than the config says, and how its error fits each."""

import math
from dataclasses import dataclass, field

import numpy as np

_SIGMAS_ALONE = 3


@dataclass(frozen=True)
class Suspect:
    code: str
    """Of the finding that names it."""
    subject: str
    """The key of the config, or the code again. Two suspects with one subject rule each other out."""
    claim: str
    """What the engine does, if so. It follows the words "The engine"."""


@dataclass(frozen=True)
class Projection:
    """One step of a block, replayed as it should be and as a suspect has it.

    The arrays have a dot product for each row, in units of the square of that row's noise floor.
    """

    name: str
    kind: str
    step: str | None
    width: int
    token: np.ndarray
    effect: np.ndarray
    """The square of what the suspect changes."""
    error: np.ndarray
    """The square of the engine's error."""
    along: np.ndarray
    """The engine's error times the effect."""
    control: np.ndarray
    """The same for the same-dtype reference's error."""
    residual: np.ndarray
    """The square of the error that is left if the suspect is true."""


@dataclass(frozen=True)
class SuspectFit:
    suspect: Suspect
    projections: list[Projection] = field(default_factory=list)
    """For the steps that the suspect changes, in the order that they run."""


@dataclass(frozen=True)
class Slope:
    """Near 0 where the engine follows the config, and near 1 where it follows the suspect."""

    value: float
    standard_error: float
    control: float
    """The slope of the same-dtype reference. Where that is not near 0, rounding itself looks like the suspect."""
    tokens: float
    """How many different tokens really count: by their weights, or because each would show the effect by itself."""


def slope_of(projections: list[Projection]) -> Slope:
    """Regress the engine's error on the suspect's effect.

    Rows of one token repeat their rounding, so the standard error is no less than what the tokens' spread gives.
    """
    if not projections:
        return Slope(0.0, math.inf, 0.0, 0.0)
    token, effect, error, along, control = (
        np.concatenate([getattr(projection, name) for projection in projections])
        for name in ("token", "effect", "error", "along", "control")
    )
    width = np.concatenate([np.full(len(projection.token), projection.width) for projection in projections])
    total, group = float(effect.sum()), np.unique(token, return_inverse=True)[1]
    value = float(along.sum()) / total
    misfit = (error - 2 * value * along + value**2 * effect).clip(0)
    weights, variances = np.bincount(group, effect), np.bincount(group, effect * misfit / width)
    variance = max(float(variances.sum()), float((np.bincount(group, along - value * effect) ** 2).sum()))
    telling_alone = int((weights**2 > _SIGMAS_ALONE**2 * variances).sum())
    counting = max(total**2 / float((weights**2).sum()), telling_alone)
    return Slope(value, math.sqrt(variance) / total, float(control.sum()) / total, counting)
