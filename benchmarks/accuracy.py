"""Planted faults and healthy runs of trained models: what llm-parity and its peers catch, and falsely flag."""

from benchmarks.judging import Run, by_rule, margins, misses, named_first, run_states
from benchmarks.measuring import hardware, table
from benchmarks.states import FAULTS, State, healthy
from suites.variants import SMOL
from tests.planted import fault

_SCALES = (0.005, 0.0075, 0.01)
_SCALED = {
    "model.layers.5.self_attn": 1,
    "model.layers.11.mlp": -1,
    "model.layers.20.self_attn": -1,
    "model.layers.26.mlp": 1,
}


def run() -> dict[str, str]:
    sweep = [
        State(SMOL, "bfloat16", "as-is", [fault("output_scale", module=m, by=1 + s * size) for m, s in _SCALED.items()])
        for size in _SCALES
    ]
    clean = healthy()
    runs = run_states([*FAULTS, *sweep, *clean])
    faults, swept, sound = runs[: len(FAULTS)], runs[len(FAULTS) : -len(clean)], runs[-len(clean) :]
    figures = [named_first(faults[1::2]), _smallest_scale(swept)]
    return {
        "accuracy": _comparison(faults, sound),
        "accuracy-figures": table(["", "Measured"], figures, misses(faults)),
        "margins": margins([run.result for run in sound]),
    }


def _comparison(faults: list[Run], sound: list[Run]) -> str:
    groups = {
        "Faults caught, held-out half": faults[1::2],
        "Other half": faults[::2],
        "False alarms": sound,
        "False alarms at 8 × 32 tokens": [run for run in sound if run.state.max_tokens == 32],
        "float32 only: caught": [run for run in faults if run.state.dtype == "float32"],
        "float32 only: false alarms": [run for run in sound if run.state.dtype == "float32"],
    }
    kinds, version = len({run.state.planted[0]["kind"] for run in faults}), sound[0].result.engine.version
    return by_rule(groups, f"{len(faults)} faults of {kinds} kinds, on vLLM {version}. {hardware()}")


def _smallest_scale(swept: list[Run]) -> list[object]:
    all_named = [{found.where for found in run.result.errors} >= _SCALED.keys() for run in swept]
    smallest = min((size for size, seen in zip(_SCALES, all_named, strict=True) if seen), default=1.0)
    return ["Smallest change of scale caught in bf16", f"{smallest:.2%}"]
