"""One run of the real engine, judged by llm-parity and by each of its peers."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from unittest import mock

import torch

from benchmarks.measuring import table
from benchmarks.peers import PEERS, Pair
from benchmarks.states import SETUPS, State
from llm_parity.checks.limits import Limits
from llm_parity.measure import traces as measure
from llm_parity.pipeline.calibration import METRICS
from llm_parity.pipeline.case import prepare_case, references_of, run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.records.finding import FAILURES
from llm_parity.records.report import CaseResult
from llm_parity.system import cache

OURS = "llm-parity"
RULES = (OURS, *PEERS)


@dataclass(frozen=True)
class Judged:
    result: CaseResult
    flagged: dict[str, bool]
    """By rule."""


@dataclass(frozen=True)
class Run(Judged):
    state: State

    @property
    def is_located(self) -> bool:
        return self.flagged[OURS] and names_block(self.result.first_fault, self.state.module)


def names_block(first_fault: str | None, pattern: str | None) -> bool:
    """A part of the block, such as its router, counts for it."""
    return pattern is not None and any(fnmatchcase(first_fault or "", p) for p in (pattern, f"{pattern}.*"))


def judge_by_all(session: Session, case: Case, scope: Scope) -> Judged:
    """The peers get the logits of the greedy requests. Any test notices an engine that crashes."""
    rows: dict[int, dict[int, tuple[torch.Tensor, ...]]] = defaultdict(dict)
    compare = measure.compare_positions

    def keep_logits(places: Any, requests: Any, completions: Any, reference: Any, engine: Any) -> Any:
        for row, (request, index) in enumerate(places if engine is not None else ()):
            if requests[request].sampling.is_greedy:
                token, same_dtype = torch.tensor(completions[request].token_ids[index]), reference[1][row].float()
                # A search for the cause measures again, against other references.
                rows[request].setdefault(index, (token, engine[row, : len(same_dtype)].float(), same_dtype))
        return compare(places, requests, completions, reference, engine)

    references_of(session, prepare_case(session, case)).forget()
    with mock.patch.object(measure, "compare_positions", keep_logits):
        result = run_case(session, case, scope).result
    pairs = [Pair(*map(torch.stack, zip(*request.values(), strict=True))) for request in rows.values()]
    has_ended = result.verdict in ("crashed", "load-failed")
    by_peers = {name: has_ended or (bool(pairs) and not passes(pairs)) for name, passes in PEERS.items()}
    return Judged(result, {OURS: result.verdict in FAILURES} | by_peers)


def run_states(states: Sequence[State]) -> list[Run]:
    """They run grouped by engine, so that each is loaded once, and come back in their own order."""
    order = sorted(range(len(states)), key=lambda at: states[at].engine)
    with Session() as session, cache.scratch() as folder:
        session.limits = Limits()
        done = {at: _run(session, states[at], str(folder / "faults.json")) for at in order}
    return [done[at] for at in range(len(states))]


def _run(session: Session, state: State, faults_file: str) -> Run:
    with open(faults_file, "w") as file:
        json.dump(state.planted, file)
    settings: dict[str, Any] = {name: getattr(state, name) for name in ("dtype", "format", "prompts", "max_tokens")}
    environment = SETUPS[state.setup] | {"PLANTED_FILE": faults_file}
    (case,) = plan(state.model, Options(engine_env=environment, scenario="plain", **settings, **state.options))
    if any(planted["kind"] == "state_leaks" for planted in state.planted):
        run_case(session, case, Scope(explain=False))  # It leaves the state that leaks.
    judged = judge_by_all(session, case, Scope(explain=False))
    run, result = Run(judged.result, judged.flagged, state), judged.result
    is_as_expected = run.is_located if state.module else result.verdict == "pass"
    surprise = "" if is_as_expected else f"<-- {state} {[found.message for found in result.errors[:2]]}"
    print(result.id, state.planted, result.verdict, result.first_fault, result.seconds, surprise, flush=True)
    return run


def count(runs: Sequence[Judged], rule: str) -> int:
    return sum(run.flagged[rule] for run in runs)


def by_rule(groups: dict[str, Sequence[Judged]], note: str) -> str:
    rows = [[rule, *(f"{count(runs, rule)} of {len(runs)}" for runs in groups.values())] for rule in RULES]
    return table(["Rule", *groups], rows, note)


def named_first(held_out: list[Run]) -> list[object]:
    caught = [run for run in held_out if run.flagged[OURS]]
    return ["Held-out faults whose module is named first", f"{sum(run.is_located for run in caught)} of {len(caught)}"]


def misses(faults: list[Run]) -> str:
    def in_words(state: State) -> str:
        planted = state.planted[0]
        settings = ", ".join(f"{key} {value}" for key, value in planted.items() if key not in ("kind", "module"))
        return f"`{planted['kind']}`{f' ({settings})' if settings else ''} in `{state.module}` of {state.title}"

    missed = [in_words(run.state) for run in faults if not run.flagged[OURS]]
    astray = [in_words(run.state) for run in faults if run.flagged[OURS] and not run.is_located]
    parts = (("Not caught", missed), ("Caught, with another module named first", astray))
    return " ".join(f"{label}: {'; '.join(states)}." for label, states in parts if states)


def margins(healthy: list[CaseResult]) -> str:
    dtypes = [name for name in ("bfloat16", "float16", "float32") if any(result.dtype == name for result in healthy)]

    def peak(metric: str, dtype: str) -> str:
        return f"{max(result.metrics.get(metric, 0) for result in healthy if result.dtype == dtype):.2f}"

    shown = {name: metric for name, metric in METRICS.items() if any(metric in result.metrics for result in healthy)}
    rows = [
        [f"`{metric}`", f"{getattr(Limits(), name):g}", *(peak(metric, dtype) for dtype in dtypes)]
        for name, metric in shown.items()
    ]
    return table(["Score", "Limit", *(f"Healthy peak, {dtype}" for dtype in dtypes)], rows)
