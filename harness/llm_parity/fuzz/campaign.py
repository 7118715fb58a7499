"""Runs drawn workloads against one loaded engine."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import hypothesis

from llm_parity.bisect.fault import Fault
from llm_parity.bisect.workload import Shrinker
from llm_parity.fuzz.strategies import workloads
from llm_parity.records.case import Case, Workload
from llm_parity.records.finding import FAILURES
from llm_parity.records.report import CaseResult
from llm_parity.runner.planning.prepare import Prepared
from llm_parity.runner.planning.scope import Scope
from llm_parity.runner.planning.sources import context_of
from llm_parity.runner.session import Session
from llm_parity.system import cache
from llm_parity.system.files import write_whole
from llm_parity.system.progress import Milestone

_QUICK = Scope(text=False, weights=False, explain=False)


class _Found(BaseException):
    """Not an Exception, so that Hypothesis stops at once: trials cost seconds, and our shrinker needs fewer."""


@dataclass
class Campaign:
    """Many examples meet more of the noise's tail than one check does. So an example fails only past wider limits, and
    counts only if it fails in the same way on a fresh engine."""

    session: Session
    prepared: Prepared
    examples: list[Workload] = field(default_factory=list)
    unconfirmed: int = 0
    last: CaseResult | None = None

    @property
    def _store(self) -> Path:
        """Failing examples are kept, and tried first the next time."""
        checkpoints = (self.prepared.served, *self.prepared.adapters)
        return cache.area("examples") / f"v1-{cache.digest([checkpoint.fingerprint for checkpoint in checkpoints])}"

    def _run(self, workload: Workload, fresh: bool = False) -> CaseResult:
        case = self.prepared.case.but(workload=workload)
        self.last = self.session.run_prepared(
            replace(self.prepared, case=case, workload=workload), _QUICK, fresh
        ).result
        return self.last

    def _try(self, workload: Workload, total: int) -> None:
        # The same settings for every example, so that one engine serves them all.
        workload = workload.but(adapter_slots=len(self.prepared.adapters), compiled=self.prepared.workload.compiled)
        self.examples.append(workload)
        progress = f"example {len(self.examples)} of {total}"
        self.session.say(Milestone(f"[{progress}]") if len(self.examples) % 25 == 0 else progress)
        result = self._run(workload)
        if result.verdict == "pass":
            return
        if result.verdict not in ("diverged", "gibberish", "crashed") or self._confirmed(workload, Fault.of(result)):
            raise _Found
        self.unconfirmed += 1

    def _confirmed(self, workload: Workload, fault: Fault) -> bool:
        return fault.outcome(self._run(workload, fresh=True)) == "hit"

    def search(self, seed: int, count: int) -> Case:
        """The smallest failing case; or, where none fails, the last example."""
        prepared, usual = self.prepared, self.session.limits
        own = list(range(len(prepared.adapters)))
        adapters: list[int | None] = [*own, None] if prepared.traits.probes else [*own[:1]] or [None]
        size, context = prepared.sources.original.vocab_size, min(1024, context_of(prepared.case, prepared.sources))
        own_prompts = [request.token_ids for request in prepared.workload.requests]
        strategy = workloads(
            prepared.tokenizer, own_prompts, size, context, prepared.case.max_tokens, adapters, prepared.traits.probes
        )

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategy)
        def explore(workload: Workload) -> None:
            self._try(workload, count)

        hypothesis.configuration.set_hypothesis_home_dir(cache.area("hypothesis"))
        self.session.limits = usual.widened_for(count)
        try:
            with contextlib.suppress(_Found):
                for path in sorted(self._store.glob("*.json")):
                    self._try(Workload.model_validate_json(path.read_bytes()), count)
                explore()
                return prepared.case.but(workload=self.examples[-1])
            return prepared.case.but(workload=self._shrunk())
        finally:
            self.session.limits = usual

    def _shrunk(self) -> Workload:
        failing = self.examples[-1]
        if self.last is None or self.last.verdict not in FAILURES or self.last.verdict == "load-failed":
            return failing
        self.session.say(Milestone(f"[example {len(self.examples)}] fails, also on a fresh engine. Shrinking it"))
        fault = Fault.of(self.last)
        small = Shrinker(failing, lambda change, workload: fault.outcome(self._run(workload)) == "hit").shrink()
        failing = small if self._confirmed(small, fault) else failing
        write_whole(self._store / f"{cache.digest(failing)}.json", failing.model_dump_json())
        return failing
