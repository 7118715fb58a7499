"""The healthy margin as measured on this machine, and the limits that follow from it."""

from dataclasses import replace
from pathlib import Path

from llm_parity.checks.limits import Limits
from llm_parity.pipeline.machine import this_machine
from llm_parity.records.base import parse, require_version
from llm_parity.records.calibration import SCHEMA, Calibration
from llm_parity.records.finding import Finding, info
from llm_parity.records.report import CaseResult
from llm_parity.system import cache
from llm_parity.system.files import read_json, write_whole

METRICS = {
    "block": "block_score",
    "row": "row_score",
    "gain": "gain_score",
    "logprob": "logprob_score",
    "position": "position_score",
    "kl": "kl_ratio",
    "margin": "margin_score",
    "depth": "depth_score",
    "weight": "weight_score",
}
_HEADROOM = 1.5
_MOST_WIDENING = 2.0
"""An engine that needs more than this is not healthy, and calibrating must not hide that."""


def limits_of(calibration: Calibration | None) -> Limits:
    """Return the limits, never tighter than the defaults, which rest on many more runs."""
    usual, peaks = Limits(), calibration.peaks if calibration else {}
    known = {name: peak * _HEADROOM for name, peak in peaks.items() if name in METRICS}
    return replace(usual, **{n: min(max(getattr(usual, n), value), getattr(widest(), n)) for n, value in known.items()})


def path() -> Path:
    return cache.area("calibration") / f"{cache.digest(this_machine().kind)}.json"


def read(file: Path) -> Calibration:
    data = read_json(file, limit_mb=1)
    require_version(data.get("schema"), SCHEMA, file)
    return parse(Calibration, data, file)


def widest() -> Limits:
    return Limits(**{name: limit * _MOST_WIDENING for name, limit in vars(Limits()).items()})


def store(healthy: list[CaseResult], when: str) -> Calibration:
    scores = {name: [r.metrics[metric] for r in healthy if metric in r.metrics] for name, metric in METRICS.items()}
    calibration = Calibration(
        hardware=this_machine().kind,
        measured=when,
        engine=f"{healthy[0].engine.name} {healthy[0].engine.version}",
        cases=len(healthy),
        peaks={name: max(values) for name, values in scores.items() if values},
    )
    write_whole(path(), calibration.model_dump_json(indent=1))
    return calibration


def of_this_machine() -> Calibration | None:
    return read(path()) if path().is_file() else None


def note_on(calibration: Calibration) -> Finding:
    day = calibration.measured[:10]
    text = f"The limits are those calibrated on {calibration.hardware} on {day}, from {calibration.cases} cases."
    return info("limits", "calibrated", text)
