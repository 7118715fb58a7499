"""Healthy runs of the default scenario: any alarm, and how near any suspect comes to one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.measuring import hardware, table
from benchmarks.states import DISTIL
from llm_parity.checks import layers
from llm_parity.checks import limits as fixed
from llm_parity.checks.limits import Limits
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records import known_faults
from llm_parity.records.case import DTYPES
from llm_parity.records.report import CaseResult
from llm_parity.records.suspects import SuspectFit, slope_of
from suites.architectures.obstacles import NOT_CHECKED, WORKAROUNDS
from suites.architectures.seeded import seeded
from suites.architectures.shared import shared_architectures
from suites.variants import GPT2, INSTRUCT, SMOL, VISION

_KNOWN = Path(__file__).parents[1] / "suites" / "known-faults.toml"
MODELS = (SMOL, INSTRUCT, VISION, GPT2, DISTIL)


@dataclass
class Sweep:
    session: Session
    results: list[CaseResult] = field(default_factory=list)
    suspects: int = 0
    nearest: float = 0.0
    """The highest slope beyond rounding, among those that are enough standard errors to count."""

    def add(self, model: str | Path, name: str | None = None, **options: Any) -> bool:
        """Return whether it counts. It does not with a known fault of the engine's, or one that `plain` shows too."""
        fits: list[SuspectFit] = []
        judge = layers.followed_suspects

        def keeping(tried: list[SuspectFit], *rest: Any) -> Any:
            fits.extend(tried)
            return judge(tried, *rest)

        with mock.patch.object(layers, "followed_suspects", keeping):
            result = self._run(model, name, options)
        is_known = any(known.concerns(result) and known.shows_in(result) for known in known_faults.load(_KNOWN))
        is_broken = is_known or (result.verdict != "pass" and self._fails_in_plain(model, name, options))
        cause = result.cause.message[:300] if result.cause else ""
        print(result.id, result.verdict, "(not counted)" * is_broken, result.seconds, cause, flush=True)
        if not is_broken:
            self.results.append(result)
            self._note(fits)
        return not is_broken

    def _run(self, model: str | Path, name: str | None, options: dict[str, Any]) -> CaseResult:
        return run_case(self.session, plan(model, Options(timeout=300, **options), name)[0]).result

    def _fails_in_plain(self, model: str | Path, name: str | None, options: dict[str, Any]) -> bool:
        """Without the suspects, whose alarms are what this sweep looks for."""
        with mock.patch.object(layers, "followed_suspects", lambda *arguments: []):
            return self._run(model, name, options | {"scenario": "plain", "max_tokens": 8}).verdict != "pass"

    def _note(self, fits: list[SuspectFit]) -> None:
        self.suspects += len(fits)
        for slope in (slope_of(fit.projections) for fit in fits):
            beyond = slope.value - max(slope.control, 0)
            if beyond >= fixed.SUSPECT_SIGMAS * slope.standard_error:
                self.nearest = max(self.nearest, beyond)


def _rows(groups: dict[str, Sweep]) -> Iterator[list[object]]:
    for kind, sweep in groups.items():
        for dtype in DTYPES:
            results = [result for result in sweep.results if result.dtype == dtype]
            alarms = [f"`{result.model}`" for result in results if result.verdict != "pass"]
            if results:
                yield [kind, dtype, len(results), ", ".join(alarms) or 0]


def run() -> dict[str, str]:
    with Session() as session:
        session.limits = Limits()
        trained, architectures = Sweep(session), Sweep(session)
        for model in MODELS:
            for dtype in DTYPES:
                trained.add(model, dtype=dtype)
        for name in (name for name in shared_architectures() if name not in NOT_CHECKED):
            for dtype in DTYPES:
                counts = architectures.add(seeded(name), name, dtype=dtype, **WORKAROUNDS.get(name, {}))
                if not counts and dtype == DTYPES[0]:
                    break
    groups = {"Trained models": trained, "Seeded architectures": architectures}
    note = (
        f"Of {sum(sweep.suspects for sweep in groups.values()):,} suspects, the nearest to an alarm had a slope of "
        f"{max(sweep.nearest for sweep in groups.values()):.2f} beyond rounding, where "
        f"{fixed.LEAST_SLOPE_BEYOND_ROUNDING} counts. {hardware()}"
    )
    return {"standard-healthy": table(["", "dtype", "Runs", "Alarms"], _rows(groups), note)}
