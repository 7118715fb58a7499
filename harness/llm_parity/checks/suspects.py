"""Suspects: names the setting that the engine misreads. A wrong cause is worse than none."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from llm_parity.checks import limits as fixed
from llm_parity.checks.limits import Limits, for_sample, is_within
from llm_parity.records.finding import Finding, error, listing
from llm_parity.records.suspects import Projection, SuspectFit, slope_of

_TIE = 0.98


@dataclass(frozen=True)
class Followed:
    """A suspect that the engine follows."""

    fit: SuspectFit
    projections: list[Projection]
    """Those in which it does."""
    alike: tuple[str, ...] = ()
    """Other keys whose misreading would have the same effect."""

    @property
    def blocks(self) -> list[str]:
        return list(dict.fromkeys(projection.name for projection in self.projections))

    @property
    def explained(self) -> float:
        return sum(float((projection.error - projection.residual).sum()) for projection in self.projections)

    def finding(self, is_cause: bool) -> Finding:
        slope, suspect = slope_of(self.projections), self.fit.suspect
        only = " only" if len(self.projections) < len(self.fit.projections) else ""
        text = f"The engine {suspect.claim}."
        if self.alike:
            text += f" Misreading {listing(f'`{key}`' for key in self.alike)} would have the same effect."
        text += (
            f" Replayed that way, transformers has the engine's error in {listing(self.blocks, 2)}{only} "
            f"(slope {slope.value:.2f} ± {slope.standard_error:.2f}; a right engine has about 0)."
        )
        return error("layers", suspect.code, text, self.blocks[0]).but(is_cause=is_cause)


def followed_suspects(fits: list[SuspectFit], faulty: Collection[str], limits: Limits) -> list[Followed]:
    """Return the suspects that the engine follows. Of several for the same step, the one that explains most stands."""
    waiting = [followed for fit in fits if (followed := _followed(fit, faulty, limits))]
    chosen = []
    while waiting:
        most = max(waiting, key=lambda followed: followed.explained)
        rivals = [other for other in waiting if _steps(other) & _steps(most)]
        best, *ties = [rival for rival in rivals if rival is most or _is_tie(rival, most)]
        others = dict.fromkeys(tie.fit.suspect.subject for tie in ties if tie.fit.suspect.code == "config-misread")
        chosen.append(
            Followed(best.fit, best.projections, tuple(key for key in others if key != best.fit.suspect.subject))
        )
        waiting = [other for other in waiting if not _steps(other) & _steps(most)]
    return chosen


def hidden_by_rounding(fits: list[SuspectFit]) -> list[str]:
    """Return the keys that the engine seems to misread, where the same-dtype reference seems to as well."""
    slopes = [(fit.suspect, slope_of(fit.projections)) for fit in fits if fit.suspect.code == "config-misread"]
    hidden = (
        suspect.subject
        for suspect, slope in slopes
        if slope.value >= max(fixed.SUSPECT_SLOPES[0], fixed.SUSPECT_SIGMAS * slope.standard_error)
        and slope.value - slope.control < fixed.LEAST_SLOPE_BEYOND_ROUNDING
    )
    return list(dict.fromkeys(hidden))


def _steps(followed: Followed) -> set[tuple[str, str, str | None]]:
    return {(projection.name, projection.kind, projection.step) for projection in followed.projections}


def _is_tie(rival: Followed, best: Followed) -> bool:
    """Return whether it explains as much, and leaves as little."""
    left, least = (np.concatenate([p.residual for p in followed.projections]).mean() for followed in (rival, best))
    return bool(rival.explained >= _TIE * best.explained and _TIE * left <= least)


def _followed(fit: SuspectFit, faulty: Collection[str], limits: Limits) -> Followed | None:
    every = fit.projections
    if every and all(_leaves_only_noise(projection, limits) for projection in every):
        explains_a_fault = any(p.name in faulty and _share_left(p, limits) <= fixed.LEFT_OF_A_FAULT for p in every)
        if (explains_a_fault or _has_direction(every, fixed.SUSPECT_SIGMAS)) and not any(map(_rules_out, every)):
            return Followed(fit, every)
    # A kernel may go wrong in one layer. Where the block failed anyway, that is no reason to blame the config.
    explained = (p for p in every if p.name not in faulty and _leaves_only_noise(p, limits))
    alone = [p for p in explained if _has_direction([p], fixed.SUSPECT_SIGMAS * 4 / 3)]
    return Followed(fit, alone) if alone else None


def _share_left(projection: Projection, limits: Limits) -> float:
    """Return the share of the squared error that the suspect leaves, in the wrong rows if there are any."""
    is_wrong = projection.error > limits.block**2
    rows = is_wrong if is_wrong.any() else ~is_wrong
    return float(projection.residual[rows].sum() / max(projection.error[rows].sum(), 1e-30))


def _leaves_only_noise(projection: Projection, limits: Limits) -> bool:
    telling = projection.residual[(projection.effect > 0) | (projection.error > limits.row**2)]
    is_noise = is_within(float(telling.mean()) ** 0.5, for_sample(limits.block, limits.row, len(telling)))
    return is_noise or is_within(float(telling.sum()), fixed.LEFT_OF_A_GROSS_FAULT * float(projection.error.sum()))


def _has_direction(projections: list[Projection], sigmas: float) -> bool:
    slope, (least, most) = slope_of(projections), fixed.SUSPECT_SLOPES
    beyond_rounding = slope.value - max(slope.control, 0)
    is_clear = beyond_rounding >= max(fixed.LEAST_SLOPE_BEYOND_ROUNDING, sigmas * slope.standard_error)
    return (
        is_clear and slope.tokens >= fixed.LEAST_TOKENS_FOR_SLOPE and slope.value >= least and beyond_rounding <= most
    )


def _rules_out(projection: Projection) -> bool:
    slope = slope_of([projection])
    return slope.value + fixed.SUSPECT_SIGMAS * slope.standard_error < fixed.SUSPECT_SLOPES[0]
