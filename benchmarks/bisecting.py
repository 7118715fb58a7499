"""The time from a real failure, the leaking adapter, to a `repro.py` that was seen to show it."""

from benchmarks.measuring import PARITY, ROUNDS, hardware, measure, spread, table
from llm_parity.records import bisection
from llm_parity.system import cache
from suites.variants import SMOL

_LEAK = ("check", SMOL, "--scenario", "mixed-adapters", "--max-tokens", "2", "--dtype", "float32")


def _round() -> tuple[float, float]:
    """With a cache of its own, so that no trial is remembered."""
    with cache.scratch() as folder:
        store = str(folder / "cache")
        checked = measure([*PARITY, *_LEAK, "--out", folder / "run"], exit_code=1, PARITY_CACHE=store)
        searched = measure([*PARITY, "bisect", folder / "run"], PARITY_CACHE=store)
        if not bisection.load(folder / "run" / bisection.RESULT).repro_confirmed:
            raise SystemExit("repro.py did not show the fault.")
    return checked.seconds, searched.seconds


def run() -> dict[str, str]:
    checks, searches = zip(*(_round() for _ in range(ROUNDS)), strict=True)
    ratios = [search / check for check, search in zip(checks, searches, strict=True)]
    rows = [
        ["The failing check, in seconds", spread(checks, 0)],
        ["`parity bisect`, in seconds", spread(searches, 0)],
        ["The second against the first", spread(ratios, 2)],
    ]
    return {"bisecting": table(["", "Measured"], rows, hardware())}
