"""Runs drawn workloads against one loaded engine."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import hypothesis
from hypothesis.strategies import SearchStrategy

from llm_parity.bisect.fault import Fault
from llm_parity.bisect.workload import Shrinker
from llm_parity.engines.registry import traits_of
from llm_parity.fuzz.api_strategies import api_requests
from llm_parity.fuzz.strategies import workloads
from llm_parity.pipeline.case import run_case, run_prepared
from llm_parity.pipeline.outcomes import Finished
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.planning.sources import context_of
from llm_parity.pipeline.session import Session
from llm_parity.records.api import FEATURES
from llm_parity.records.case import Case
from llm_parity.records.finding import FAILURES, warning
from llm_parity.records.report import CaseResult
from llm_parity.records.workload import Workload
from llm_parity.system import cache
from llm_parity.system.files import write_whole
from llm_parity.system.progress import Milestone
from llm_parity.workloads.api.material import ApiMaterial

_QUICK = Scope(text=False, weights=False, path=False, explain=False)
_REPEATS = 4


class _Found(BaseException):
    """Not an Exception, so that Hypothesis stops at once: trials cost seconds, and our shrinker needs fewer."""


@dataclass
class Campaign:
    """With many examples, some score high by chance. So the limits are raised, and a failure counts only if a fresh
    engine shows it too."""

    session: Session
    prepared: PreparedCase
    examples: list[Workload] = field(default_factory=list)
    unconfirmed: int = 0
    last: Finished | None = None
    failure: Finished | None = None
    """The smallest run that showed a confirmed fault; or the example that could not be judged."""

    @property
    def _store(self) -> Path:
        """Failing examples are kept, and tried first the next time."""
        checkpoints = (self.prepared.files.engine_model, *self.prepared.files.engine_adapters)
        return cache.area("examples") / f"v1-{cache.digest([checkpoint.fingerprint for checkpoint in checkpoints])}"

    def _run(self, workload: Workload, fresh: bool = False) -> CaseResult:
        case = self.prepared.case.but(workload=workload)
        self.last = run_prepared(
            self.session, replace(self.prepared, case=case, workload=workload, conversation=None), _QUICK, fresh
        )
        return self.last.result

    def _try(self, workload: Workload, total: int) -> None:
        # The same settings for every example, so that one engine serves them all.
        planned, slots = self.prepared.workload, len(self.prepared.files.engine_adapters)
        workload = workload.but(adapter_slots=slots, compiled=planned.compiled, speculative=planned.speculative)
        self.examples.append(workload)
        progress = f"example {len(self.examples)} of {total}"
        self.session.say(Milestone(f"[{progress}]") if len(self.examples) % 25 == 0 else progress)
        result = self._run(workload)
        if result.verdict == "pass":
            return
        if result.verdict not in ("diverged", "gibberish", "crashed") or self._confirmed(workload, Fault.of(result)):
            self.failure = self.last
            raise _Found
        self.unconfirmed += 1

    def _confirmed(self, workload: Workload, fault: Fault) -> bool:
        return fault.outcome(self._run(workload, fresh=True)) == "hit"

    def _strategy(self) -> SearchStrategy[Workload]:
        prepared = self.prepared
        if feature := next((name for name in FEATURES if name == prepared.case.scenario), None):
            first, can_force = prepared.workload.requests[0], "forced-replies" in prepared.abilities
            tokenizer, max_tokens = prepared.files.tokenizer, prepared.case.max_tokens
            material = ApiMaterial(tokenizer, (), max_tokens, prepared.context, first.adapter, can_force)
            requests = (first.with_task(max_tokens=1),)
            return api_requests(material, feature).map(lambda api: Workload(requests=requests, api=api))
        scheduler = traits_of(prepared.case).scheduler
        adapter_numbers = list(range(len(prepared.files.engine_adapters)))
        adapters: list[int | None] = [*adapter_numbers, None] if scheduler else [*adapter_numbers[:1]] or [None]
        size, context = (
            prepared.files.sources.original.vocab_size,
            min(1024, context_of(prepared.case, prepared.files.sources)),
        )
        own_prompts = [request.token_ids for request in prepared.workload.requests]
        return workloads(
            prepared.files.tokenizer, own_prompts, size, context, prepared.case.max_tokens, adapters, scheduler
        )

    def search(self, seed: int, count: int) -> Case:
        """Return the smallest failing case; or, where none fails, the last example."""
        prepared, usual = self.prepared, self.session.limits

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(self._strategy())
        def explore(workload: Workload) -> None:
            self._try(workload, count)

        hypothesis.configuration.set_hypothesis_home_dir(cache.area("hypothesis"))
        self.session.limits = usual.widened_for(count)
        try:
            with contextlib.suppress(_Found):
                for path in sorted(self._store.glob("*.json")):
                    stored = Workload.model_validate_json(path.read_bytes())
                    if all(request.feature == prepared.case.scenario for request in stored.api):
                        self._try(stored, count)
                explore()
                return prepared.case.but(workload=self.examples[-1])
            return prepared.case.but(workload=self._shrunk())
        finally:
            self.session.limits = usual

    def final_run(self, case: Case) -> Finished:
        """Run the case with every check. What the search found stands, also where this run does not show it."""
        done = run_case(self.session, case, Scope(path=False), fresh=True)
        if self.failure is None or done.result.verdict in FAILURES:
            return done
        result = self.failure.result
        if result.verdict in FAILURES and case.workload:
            hits = 2 + sum(self._confirmed(case.workload, Fault.of(result)) for _ in range(_REPEATS))
            text = (
                f"The fault comes and goes: it showed in {hits} of {3 + _REPEATS} runs ({hits / (3 + _REPEATS):.0%})."
            )
            result = result.but(findings=(*result.findings, warning("scenario", "comes-and-goes", text)))
        return Finished(result, self.failure.log)

    def _shrunk(self) -> Workload:
        failing = self.examples[-1]
        result = self.last.result if self.last else None
        if result is None or result.verdict not in FAILURES or result.verdict == "load-failed":
            return failing
        self.session.say(Milestone(f"[example {len(self.examples)}] fails, also on a fresh engine. Shrinking it"))
        fault = Fault.of(result)
        small = Shrinker(failing, lambda change, workload: fault.outcome(self._run(workload)) == "hit").shrink()
        if self._confirmed(small, fault):
            failing, self.failure = small, self.last
        write_whole(self._store / f"{cache.digest(failing)}.json", failing.model_dump_json())
        return failing
