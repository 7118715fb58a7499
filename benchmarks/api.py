"""Runs of the scenarios for a server's API, on real servers with nothing planted."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import hypothesis

from benchmarks.measuring import hardware, table
from llm_parity.fuzz.api_strategies import api_requests
from llm_parity.pipeline.case import load_engine, prepare_case, run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.session import Session
from llm_parity.records.api import FEATURES, ApiRequest, Feature
from llm_parity.records.case import Case
from llm_parity.records.known_faults import KNOWN_BUG
from llm_parity.records.report import CaseResult
from llm_parity.workloads.api.material import ApiMaterial
from suites.chat_models import serve_command, sglang_serve, tool_caller, with_template
from suites.variants import INSTRUCT

_API_ONLY = Scope(text=False, layers=False, weights=False, explain=False)
_OUTCOMES = ("Pass", "Known bug", "Inconclusive", "Alarm")


def _drawn(session: Session, case: Case, feature: Feature, count: int) -> Iterator[Case]:
    """Yield workloads as `parity fuzz` draws them. No two are the same."""
    prepared = prepare_case(session, case)
    material = ApiMaterial(prepared.files.tokenizer, (), 16, prepared.context, None, bool(case.launch))
    found: list[tuple[ApiRequest, ...]] = []

    @hypothesis.settings(max_examples=4 * count, derandomize=True, database=None, deadline=None)
    @hypothesis.given(api_requests(material, feature))
    def keep(api: tuple[ApiRequest, ...]) -> None:
        found.extend([] if api in found else [api])

    keep()
    first = prepared.workload.requests[0].with_task(max_tokens=1)
    yield from (case.but(workload=prepared.workload.but(requests=(first,), api=api)) for api in found[-count:])


def _runs(session: Session, model: Any, counts: dict[Feature, int], **options: Any) -> Iterator[CaseResult]:
    """Run each scenario as it is, and then drawn workloads, up to its count."""
    for feature, count in counts.items():
        (case,) = plan(model, Options(scenario=feature, **options))
        for variant in [case, *(_drawn(session, case, feature, count - 1) if count > 1 else ())]:
            result = run_case(session, variant, _API_ONLY).result
            print(result.id, result.verdict, result.seconds, result.cause and result.cause.message, flush=True)
            yield result


def _outcome(result: CaseResult) -> str:
    if result.verdict in ("pass", "inconclusive"):
        return result.verdict.capitalize()
    return "Known bug" if any(finding.code == KNOWN_BUG for finding in result.findings) else "Alarm"


def run() -> dict[str, str]:
    model, results = with_template(), {}
    launch = serve_command(model, "hermes")
    with Session() as session, Session() as client:
        results["`vllm serve`, with tokens forced"] = list(
            _runs(session, model, dict.fromkeys(FEATURES, 30), launch=launch)
        )
        prepared = prepare_case(session, plan(model, Options(launch=launch))[0])
        url = getattr(load_engine(session, prepared).runner, "url")  # noqa: B009
        results["The same by URL"] = list(
            _runs(client, model, {"streaming": 20, "structured": 1, "sampling": 29}, engine=url)
        )
        results["`sglang serve`, with tokens forced"] = list(
            _runs(
                session, model, dict.fromkeys(FEATURES, 10), launch=sglang_serve(model, "--tool-call-parser", "hermes")
            )
        )
        results["`llama-server`"] = [
            *_runs(session, INSTRUCT, {"streaming": 9, "sampling": 20}, engine="llama.cpp"),
            *_runs(session, tool_caller(), {"tools": 1}, engine="llama.cpp"),
        ]
    results["All"] = [result for group in results.values() for result in group]
    rows: list[list[object]] = []
    for name, group in results.items():
        counts, ends = Counter(result.scenario for result in group), Counter(map(_outcome, group))
        rows.append([name, *(counts[feature] for feature in FEATURES), *(ends[outcome] for outcome in _OUTCOMES)])
    return {"api": table(["", *(f"`{feature}`" for feature in FEATURES), *_OUTCOMES], rows, hardware())}
