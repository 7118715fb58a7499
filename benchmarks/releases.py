"""Architectures, formats, scenarios and `fuzz` on each release of vLLM that the harness supports."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from packaging.specifiers import SpecifierSet

from benchmarks import breadth_states
from benchmarks.measuring import hardware, table
from llm_parity.engines.vllm.environments import DEFAULT_VERSIONS, distribution, releases
from llm_parity.fuzz.campaign import Campaign
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.run import run_in_turn
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from llm_parity.workloads.scenarios import SCENARIOS
from suites.architectures.obstacles import SHORTER_WINDOW, WORKAROUNDS
from suites.architectures.seeded import seeded
from suites.variants import INSTRUCT, shallow

_NEWEST = DEFAULT_VERSIONS[distribution()]
_SUPPORTED = SpecifierSet(f">=0.27.1,<={_NEWEST}")
_FUZZ_SEED, _FUZZ_EXAMPLES = 0, 30

Results = dict[str, CaseResult]
"""By a case's title."""


def _cases(engine: str) -> Iterator[tuple[str, Case]]:
    def case(model: Any, **options: Any) -> Case:
        return plan(model, Options(**{"engine": engine, "scenario": "plain", "max_tokens": 8, **options}))[0]

    for name in breadth_states.ARCHITECTURES:
        yield f"`{name}`", case(seeded(name))
        # The shorter window makes another model, on a release that does not lengthen it.
        if name in WORKAROUNDS and WORKAROUNDS[name] != SHORTER_WINDOW:
            yield f"`{name}`, with its workaround", case(seeded(name), **WORKAROUNDS[name])
    for kind in ("bin", "bnb-nf4", "lora", *breadth_states.formats()):
        yield f"`--format {kind}`", case(shallow(), format=kind)
    for name, scenario in SCENARIOS.items():
        # `compiled` compiles for minutes on a CPU.
        if name != "compiled" and not scenario.needs_images and not scenario.needs_server:
            yield f"`--scenario {name}`", case(shallow(INSTRUCT), scenario=name)


def _results(engine: str) -> Iterator[tuple[str, CaseResult]]:
    cases = dict(_cases(engine))
    with Session() as session:
        for title, done in zip(
            cases, run_in_turn(session, list(cases.values()), partial(prepare_case, session)), strict=True
        ):
            yield title, done.result
        (case,) = plan(shallow(), Options(engine=engine, scenario="plain"))
        campaign = Campaign(session, prepare_case(session, case))
        yield "`fuzz`", campaign.final_run(campaign.search(_FUZZ_SEED, _FUZZ_EXAMPLES)).result


def sweep(version: str) -> Results:
    results = {}
    for title, result in _results(f"vllm=={version}"):
        errors = [found.message for found in result.errors[:2]]
        print(version, title, result.verdict, result.first_fault, *errors, flush=True)
        results[title] = result
    return results


def tables(swept: dict[str, Results]) -> dict[str, str]:
    titles = list(swept[_NEWEST])
    passes = [sum(result.verdict == "pass" for result in results.values()) for results in swept.values()]
    rows = [[f"Of {len(titles)} cases, pass", *map(str, passes)]]
    for title in titles:
        verdicts = [results[title].verdict for results in swept.values()]
        if set(verdicts) != {"pass"}:
            rows.append([title, *verdicts])
    return {"releases": table(["", *swept], rows, hardware())}


def run() -> dict[str, str]:
    return tables({str(version): sweep(str(version)) for version in _SUPPORTED.filter(releases())})
