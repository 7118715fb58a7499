"""The search's own logic, with a scripted engine."""

import itertools
import random
from types import SimpleNamespace

from llm_parity.bisect import investigation
from llm_parity.fuzz.campaign import Campaign
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.outcomes import Finished
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.records.workload import Request, Workload
from suites.findings import said
from tests.stored import failing, passing


def test_a_fault_that_comes_and_goes_is_retried_and_its_rate_reported(tiny_model, tmp_path, monkeypatch):
    chance = random.Random(0)
    workload = Workload(requests=[Request(token_ids=range(1, 40), max_tokens=4)] * 2)
    result = failing().but(case=Case(model=str(tiny_model), dtype="float32"), workload=workload, checkpoints=())

    def run(case, scope, fresh):
        reaches = max(len(request.token_ids) for request in case.workload.requests) >= 10
        return SimpleNamespace(result=result if reaches and chance.random() < 0.5 else passing())

    session = Session()
    monkeypatch.setattr("llm_parity.bisect.trials.run_case", lambda _, *arguments: run(*arguments))
    for name, value in (
        ("repro.script", ""),
        ("repro.arguments_of", {}),
        ("repro.confirm", None),
        ("layers.prove", []),
    ):
        monkeypatch.setattr(f"llm_parity.bisect.{name}", lambda *arguments, value=value: value)
    monkeypatch.setattr(
        "llm_parity.bisect.trials.screened", lambda _, case, fault, fresh: run(case, None, fresh).result
    )
    found = investigation.Investigation(session, result, tmp_path, 60).run()
    assert 0.2 <= found.rate <= 0.8
    assert [len(request.token_ids) for request in found.requests] == [10]
    assert "comes and goes" in (tmp_path / "issue.md").read_text()


def test_fuzzing_fails_with_the_rate_where_its_last_run_lacks_the_fault(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    results = itertools.chain([failing(), failing()], itertools.repeat(passing()))

    def run(*arguments, **options):
        return Finished(next(results), "")

    session = Session()
    for step in ("run_case", "run_prepared"):
        monkeypatch.setattr(f"llm_parity.fuzz.campaign.{step}", run)
    campaign = Campaign(session, prepare_case(session, Case(model=str(tiny_model), dtype="float32")))
    result = campaign.final_run(campaign.search(seed=0, count=5)).result
    assert result.verdict == "diverged"
    assert "2 of 7 runs" in said(result, "comes-and-goes")
