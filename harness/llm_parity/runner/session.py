"""Runs cases, keeping the engine and the reference from one to the next."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from llm_parity.engines import registry
from llm_parity.engines.protocol import Engine, EngineFailure, LoadedEngine
from llm_parity.errors import InputError, SetupError
from llm_parity.records.case import Case
from llm_parity.records.finding import by_importance
from llm_parity.records.report import CaseResult, EngineIdentity
from llm_parity.runner.judge.calibration import current_limits
from llm_parity.runner.machine import this_machine
from llm_parity.runner.planning import naming, preflight
from llm_parity.runner.planning.scope import Scope
from llm_parity.runner.planning.sources import provenance
from llm_parity.system import cache, hardware, secrets
from llm_parity.system.progress import Say, notices_only

if TYPE_CHECKING:
    from llm_parity.reference.models.reference import Reference
    from llm_parity.runner.attempt import Judgement
    from llm_parity.runner.observe import Observation
    from llm_parity.runner.planning.prepare import Prepared

_LOG_LIMIT = 4 * 2**20
_WHOLE = Scope()


@dataclass(frozen=True)
class Finished:
    result: CaseResult
    log: str
    observation: Observation | None = None


class Session:
    """One engine is alive at a time. What needs torch is imported late, so that the engine starts meanwhile."""

    def __init__(self, say: Say = notices_only) -> None:
        self.say = say
        self.limits, self._limit_notes = current_limits()
        self._engine: Engine | None = None
        self._engine_key = ""
        self._resources, self._reservation = contextlib.ExitStack(), contextlib.ExitStack()
        self._gpus: tuple[str, ...] = ()
        self._gpu_need: hardware.GpuNeed | None = None
        self._last_gpus: tuple[str, ...] = ()
        self._references: dict[str, Reference] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """The next case gets a new engine process."""
        self.release()
        self._engine = None
        self._resources.close()

    def release(self) -> None:
        """Unloads the model and gives its GPUs back. The imported engine stays."""
        if self._engine is not None:
            self._engine.unload()
        if self._gpus:
            from llm_parity.reference.device import free_gpu_memory

            self._references = {}
            free_gpu_memory()
        self._reservation.close()
        self._gpus = ()

    def engine_for(self, case: Case) -> Engine:
        key = cache.digest(case.engine, case.engine_python, case.engine_env, case.launch, case.served_model)
        key = cache.digest(key, case.ranks, case.no_install)
        if self._engine is None or key != self._engine_key:
            self.close()
            self._engine = registry.create(case, self._resources.enter_context(cache.scratch()), self.say)
            self._engine_key = key
            self._resources.callback(self._engine.close)
        return self._engine

    def warm_up(self, case: Case) -> None:
        self.engine_for(case).warm_up(case.is_compiled)

    def require_ready(self, case: Case) -> None:
        """Raises SetupError where the case could not run on this machine as it is now."""
        if need := preflight.gpu_need(case):
            self.engine_for(case).require_ready(case.is_compiled)
            hardware.require_free_gpus(need)

    def prepare(self, case: Case) -> Prepared:
        self.require_ready(case)
        preflight.require_disk([case])
        from llm_parity.runner.planning.prepare import prepare

        return prepare(case, self.say)

    def load(self, prepared: Prepared, fresh: bool = False) -> LoadedEngine:
        """`fresh` rules out a model that is loaded already."""
        case, engine = prepared.case, self.engine_for(prepared.case)
        need = preflight.gpu_need(case)
        if self._gpus and need != self._gpu_need:
            self.release()
        if need and not self._gpus:
            self.say("Waiting for a free GPU")
            # With the same GPUs as last time, the engine need not be imported again.
            self._gpus = tuple(self._reservation.enter_context(hardware.reserve_gpus(need, self._last_gpus)))
            self._gpu_need, self._last_gpus = need, self._gpus
        self.say("Loading the engine")
        return engine.load(prepared.deployment(self._gpus), fresh)

    def references(self, prepared: Prepared) -> tuple[Reference, Reference | None]:
        from llm_parity.reference.device import choose_device
        from llm_parity.reference.models.reference import Reference

        intent = prepared.intent
        device = prepared.case.reference_device or choose_device(intent.truth.model, intent.truth.dtype, self._gpus)
        adapters = [adapter and adapter.fingerprint for adapter in intent.adapters]
        wanted = {
            cache.digest(intended.key, adapters, device): Reference(
                replace(intended, device=device), intent.adapters, twin=intended is intent.truth
            )
            for intended in filter(None, (intent.truth, intent.unquantised))
        }
        self._references = {key: self._references.get(key, new) for key, new in wanted.items()}
        truth, *unquantised = self._references.values()
        return truth, next(iter(unquantised), None)

    def _build_reference(self, prepared: Prepared) -> None:
        """Loading keeps one core busy, so this is free. A failure here comes again where it is reported."""
        for reference in filter(None, self.references(prepared)):
            for request in prepared.workload.requests:
                reference.variant(request.adapter)

    def run(self, case: Case, scope: Scope = _WHOLE, fresh: bool = False) -> Finished:
        """Never raises for the case's sake: bad input gives `inconclusive`, so that other cases go on."""
        started = time.monotonic()
        try:
            self.warm_up(case)
            prepared = self.prepare(case)
        except (InputError, SetupError) as error:
            return refused(case, str(error))
        return self.run_prepared(prepared, scope, fresh, started)

    def run_prepared(
        self, prepared: Prepared, scope: Scope = _WHOLE, fresh: bool = False, started: float | None = None
    ) -> Finished:
        from llm_parity.runner import attempt

        started, served = started or time.monotonic(), None
        engine = self.engine_for(prepared.case)
        try:
            with ThreadPoolExecutor(1) as meanwhile:
                if not hardware.gpus():  # On a GPU, the reference gets what room the engine leaves.
                    meanwhile.submit(self._build_reference, prepared)
                served = self.load(prepared, fresh)
            judged = attempt.attempt(prepared, served, self.references(prepared), scope, self.limits, self.say)
        except EngineFailure as failure:
            judged = attempt.after_engine_failure(failure, prepared, self.references(prepared)[0])
        except (SetupError, InputError) as failure:
            judged = attempt.after_setup_failure(SetupError(failure), prepared, engine_loaded=served is not None)
        if any(finding.code == "not-finite" for finding in judged.findings):
            engine.unload()  # NaN stays in vLLM's KV cache, and would be blamed on the next case.
        judged = replace(judged, findings=[*judged.findings, *self._limit_notes])
        checkpoints = prepared.sources.provenance()
        if prepared.served is not prepared.sources.model:
            checkpoints += (provenance("derived", prepared.served),)
        result = _result(prepared.case, judged, engine.identity()).but(
            workload=prepared.workload,
            checkpoints=checkpoints,
            seconds=round(time.monotonic() - started, 1),
            eager_only=prepared.traits.probes and not engine.identity().compiled,
        )
        log = engine.log.read_bytes()[-_LOG_LIMIT:].decode(errors="replace")
        return Finished(result, secrets.scrub(log), judged.observation)


def refused(case: Case, reason: str) -> Finished:
    """The result of a case that could not be started."""
    from llm_parity.runner.attempt import unjudged

    judged = unjudged("set-up", "inconclusive", reason)
    return Finished(_result(case, judged, EngineIdentity(name=naming.engine_name(case))), "")


def _result(case: Case, judged: Judgement, engine: EngineIdentity) -> CaseResult:
    stored = naming.without_secrets(case)
    findings = by_importance(dict.fromkeys(judged.findings))
    return CaseResult(
        id=naming.case_id(case),
        model=naming.model_name(case),
        format=case.format,
        dtype=case.dtype or "auto",
        scenario=case.scenario,
        engine=engine,
        hardware=this_machine(),
        verdict=judged.verdict,
        first_fault=judged.first_fault,
        findings=tuple(finding.but(message=secrets.scrub(finding.message)) for finding in findings),
        checks=judged.checks,
        metrics=judged.metrics,
        stand_in_for=case.stand_in_for,
        command=naming.command_for(stored),
        case=stored,
        evidence=judged.evidence,
    )
