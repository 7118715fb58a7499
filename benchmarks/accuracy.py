"""What is caught and what is falsely flagged, by llm-parity and by its peers, on the same runs of the real engine."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.measuring import hardware, table, target
from benchmarks.peers import PEERS, Pair
from benchmarks.states import FAULTS, SETUPS, State, healthy
from llm_parity.checks.limits import Limits
from llm_parity.records.finding import FAILURES
from llm_parity.records.report import CaseResult
from llm_parity.reference.comparing import measure
from llm_parity.runner.judge.calibration import METRICS
from llm_parity.runner.planning.cases import plan
from llm_parity.runner.planning.options import Options
from llm_parity.runner.planning.scope import Scope
from llm_parity.runner.session import Session
from llm_parity.system import cache
from suites.variants import SMOL
from tests.planted import fault

OURS = "llm-parity"
_SCALES = (0.005, 0.0075, 0.01)
_SCALED = {
    "model.layers.5.self_attn": 1,
    "model.layers.11.mlp": -1,
    "model.layers.20.self_attn": -1,
    "model.layers.26.mlp": 1,
}


@dataclass(frozen=True)
class Run:
    state: State
    result: CaseResult
    flagged: dict[str, bool]


def _run(session: Session, state: State, faults_file: Path) -> Run:
    faults_file.write_text(json.dumps(state.planted))
    environment = SETUPS[state.setup] | {"PLANTED_FILE": str(faults_file)}
    settings: dict[str, Any] = {name: getattr(state, name) for name in ("dtype", "format", "prompts", "max_tokens")}
    (case,) = plan(state.model, Options(engine_env=environment, scenario="plain", **settings))
    rows: dict[int, list[tuple[torch.Tensor, ...]]] = defaultdict(list)
    compare = measure.compare_positions

    def keep_logits(places: Any, requests: Any, completions: Any, reference: Any, engine: Any) -> Any:
        for row, (request, index) in enumerate(places):
            token = torch.tensor(completions[request].token_ids[index])
            rows[request].append((token, engine[row, : reference[1].shape[1]].float(), reference[1][row].float()))
        return compare(places, requests, completions, reference, engine)

    session.references(session.prepare(case)).forget()
    with mock.patch.object(measure, "compare_positions", keep_logits):
        result = session.run(case, Scope(explain=False)).result
    if result.verdict not in ("pass", "diverged", "gibberish"):
        raise SystemExit(f"{state} could not be judged: {result.errors[0].message}")
    pairs = [Pair(*map(torch.stack, zip(*request, strict=True))) for request in rows.values()]
    flagged = {OURS: result.verdict in FAILURES} | {name: not passes(pairs) for name, passes in PEERS.items()}
    surprise = "" if result.first_fault == state.module and flagged[OURS] == bool(state.module) else " <--"
    print(result.id, state.planted, result.verdict, result.first_fault, result.seconds, flagged, surprise)
    return Run(state, result, flagged)


def run() -> dict[str, str]:
    sweep = [
        State(SMOL, "bfloat16", "as-is", [fault("output_scale", module=m, by=1 + s * size) for m, s in _SCALED.items()])
        for size in _SCALES
    ]
    clean = healthy()
    states = [*FAULTS, *sweep, *clean]
    # Grouped by engine, so that each is loaded once.
    order = sorted(
        range(len(states)),
        key=lambda at: (states[at].setup, states[at].model, states[at].dtype, states[at].format),
    )
    with Session() as session, cache.scratch() as folder:
        session.limits = Limits()
        done = {at: _run(session, states[at], folder / "faults.json") for at in order}
    runs = [done[at] for at in range(len(states))]
    faults, swept, sound = runs[: len(FAULTS)], runs[len(FAULTS) : -len(clean)], runs[-len(clean) :]
    return {
        "accuracy": _comparison(faults, sound),
        "accuracy-targets": _targets(faults, swept, sound),
        "margins": _margins(sound),
    }


def _count(runs: list[Run], rule: str) -> int:
    return sum(run.flagged[rule] for run in runs)


def _comparison(faults: list[Run], sound: list[Run]) -> str:
    full = [run for run in sound if run.state.max_tokens == 32]
    groups = {
        "Faults caught, held-out half": faults[1::2],
        "Other half": faults[::2],
        "False alarms": sound,
        "False alarms at 8 × 32 tokens": full,
        "float32 only: caught": [run for run in faults if run.state.dtype == "float32"],
        "float32 only: false alarms": [run for run in sound if run.state.dtype == "float32"],
    }
    rows = [[rule, *(f"{_count(runs, rule)} of {len(runs)}" for runs in groups.values())] for rule in (OURS, *PEERS)]
    kinds = len({run.state.planted[0]["kind"] for run in faults})
    engine = sound[0].result.engine
    return table(
        ["Rule", *groups], rows, f"{len(faults)} faults of {kinds} kinds, on vLLM {engine.version}. {hardware()}"
    )


def _targets(faults: list[Run], swept: list[Run], sound: list[Run]) -> str:
    held = faults[1::2]
    caught = [run for run in held if run.flagged[OURS]]
    named = sum(run.result.first_fault == run.state.module for run in caught)
    best_peer = max(_count(held, peer) for peer in PEERS)
    all_named = [{found.where for found in run.result.errors} >= _SCALED.keys() for run in swept]
    smallest = min((size for size, seen in zip(_SCALES, all_named, strict=True) if seen), default=1.0)
    share, alarms = len(caught) / len(held), _count(sound, OURS)
    rows = [
        ["Faults caught, held-out half", "at least 95%", f"{share:.0%}", target(share, 0.95, at_least=True)],
        [
            "More than any peer",
            f"over {best_peer}",
            len(caught),
            target(len(caught), best_peer + 1, True),
        ],
        [
            "Right module named first",
            "at least 95%",
            f"{named} of {len(caught)}",
            target(named / len(caught), 0.95, True),
        ],
        ["Smallest change of scale caught in bf16", "1%", f"{smallest:.2%}", target(smallest, 0.01)],
        ["False alarms", "0", f"{alarms} of {len(sound)}", target(alarms, 0)],
    ]
    missed = [_in_words(run.state) for run in faults if not run.flagged[OURS]]
    return table(["", "Target", "Measured", ""], rows, f"Not caught: {'; '.join(missed)}." if missed else "")


def _in_words(state: State) -> str:
    settings = ", ".join(f"{key} {value}" for key, value in state.planted[0].items() if key not in ("kind", "module"))
    return f"`{state.planted[0]['kind']}` ({settings}) in `{state.module}`, in {state.dtype}"


def _margins(sound: list[Run]) -> str:
    dtypes = ("bfloat16", "float16", "float32")

    def peak(metric: str, dtype: str) -> str:
        return f"{max((run.result.metrics.get(metric, 0) for run in sound if run.state.dtype == dtype), default=0):.2f}"

    shown = {name: metric for name, metric in METRICS.items() if any(metric in run.result.metrics for run in sound)}
    rows = [
        [f"`{metric}`", f"{getattr(Limits(), name):g}", *(peak(metric, dtype) for dtype in dtypes)]
        for name, metric in shown.items()
    ]
    return table(["Score", "Limit", *(f"Healthy peak, {dtype}" for dtype in dtypes)], rows)
