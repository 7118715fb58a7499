"""One case from a loaded engine to its result. A failure of either side is a result too."""

from dataclasses import dataclass, field

from llm_parity.checks.limits import Limits
from llm_parity.checks.result import CheckResult
from llm_parity.engines.protocol import EngineFailure, LoadedEngine
from llm_parity.errors import SetupError
from llm_parity.records.case import CHECKS
from llm_parity.records.evidence import Evidence
from llm_parity.records.finding import CheckState, Finding, Verdict, error, errors_in, info
from llm_parity.reference.models.reference import Reference
from llm_parity.runner.judge import evidence
from llm_parity.runner.judge import verdict as judge
from llm_parity.runner.measure import causes as explain
from llm_parity.runner.observe import Observation, observe
from llm_parity.runner.planning.prepare import Prepared
from llm_parity.runner.planning.scope import Scope
from llm_parity.system import cache
from llm_parity.system.progress import Say


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    findings: list[Finding]
    checks: dict[str, CheckState] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    first_fault: str | None = None
    evidence: Evidence = field(default_factory=Evidence)
    observation: Observation | None = None
    """Its rows on disk are gone."""


def attempt(
    prepared: Prepared,
    served: LoadedEngine,
    references: tuple[Reference, Reference | None],
    scope: Scope,
    limits: Limits,
    say: Say,
) -> Judgement:
    reference = references[0]
    with cache.scratch() as folder:
        seen = observe(prepared, served, *references, folder, scope, say)
        outcomes = judge.run_checks(prepared, seen, reference, served.identity.compiled, limits)
        causes = explain.explain(prepared, seen, outcomes, reference, limits) if scope.explain else []
    verdict, unmet = judge.verdict_of(outcomes, prepared)
    findings = [*causes, *(finding for outcome in outcomes for finding in outcome.findings), *unmet]
    findings += [info("engine", "engine-note", note) for note in (*_assumptions(prepared), *served.notes)]
    first_fault = next(iter(judge.faulty_modules(findings, prepared)), None)
    shown = Evidence()
    if scope.explain:
        shown = evidence.gather(prepared, seen, limits)
        if verdict in ("diverged", "gibberish"):
            shown = shown.but(parting=evidence.parting(prepared, seen, reference, limits))
        if first_fault and prepared.case.ranks > 1 and seen.measured.blocks:
            # A block's output is summed over the ranks, so only a look inside can name one.
            findings += explain.narrow(prepared, served, reference, first_fault, limits)
    metrics = {name: float(f"{value:.4g}") for outcome in outcomes for name, value in outcome.metrics.items()}
    return Judgement(verdict, findings, _states(outcomes), metrics, first_fault, shown, seen)


def _assumptions(prepared: Prepared) -> list[str]:
    text = f"A server does not tell its dtype, so {prepared.intent.truth.dtype} was assumed. Set it with --dtype."
    return [] if prepared.traits.probes or prepared.traits.dtype else [text]


def _states(outcomes: list[CheckResult]) -> dict[str, CheckState]:
    states = {outcome.check: outcome.state for outcome in outcomes}
    return {name: states.get(name, "not-run") for name in CHECKS}


def unjudged(check: str, verdict: Verdict, message: str, inspection: list[Finding] | None = None) -> Judgement:
    """The result of a case in which nothing was compared."""
    outcomes = [] if inspection is None else [judge.checkpoint_outcome(inspection, engine_failed=True)]
    states = _states(outcomes)
    skipped = [
        info(name, "not-run", f"Did not run: the {check} failed.") for name in CHECKS if states[name] == "not-run"
    ]
    return Judgement(verdict, [error(check, verdict, message), *(inspection or ()), *skipped], states)


def after_engine_failure(failure: EngineFailure, prepared: Prepared, reference: Reference) -> Judgement:
    verdict, message = failure.verdict, str(failure)
    largest = max(max(request.token_ids) for request in prepared.workload.requests)
    if verdict == "crashed" and not prepared.served.gguf and largest >= prepared.served.vocab_size:
        verdict, message = "diverged", f"The engine's vocabulary has no token {largest}. {message}"
    if verdict == "load-failed":
        # It is the engine's fault only if the reference can run this checkpoint.
        try:
            reference.continuation([0], min(prepared.workload.adapters, default=None), 1, seconds=1e9)
        except SetupError as error:
            verdict, message = "inconclusive", f"Neither side loads this checkpoint. {error} {message}"
    return unjudged("engine", verdict, message, prepared.inspection)


def after_setup_failure(failure: SetupError, prepared: Prepared, engine_loaded: bool) -> Judgement:
    ignored = engine_loaded and any(found.code == "adapter-key-unmatched" for found in errors_in(prepared.inspection))
    check = "reference" if engine_loaded else "engine"
    return unjudged(check, "diverged" if ignored else "inconclusive", str(failure), prepared.inspection)
