"""Results to build reports from: those of a real run, kept as the sample of the stored format."""

from pathlib import Path

from llm_parity.records import run_folder

SAMPLES = Path(__file__).parent / "samples" / "v1"


def sample_report():
    return run_folder.load(SAMPLES / "run")


def passing():
    return next(case for case in sample_report().cases if case.verdict == "pass")


def failing():
    return next(case for case in sample_report().cases if case.verdict == "diverged")


def night(number, *cases, **changes):
    plain = {"changes": (), "trends": {}, "baseline": None, "cases": cases}
    return sample_report().but(
        **plain | {"id": f"night{number}", "started": f"2026-01-{number:02}T02:00:00+00:00"} | changes
    )
