"""Runs cases, keeping the engine and the reference from one to the next."""

from __future__ import annotations

import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from llm_parity.engines import registry
from llm_parity.engines.protocol import Engine, EngineFailure, LoadedEngine
from llm_parity.errors import InputError, SetupError, describe
from llm_parity.pipeline import calibration
from llm_parity.pipeline.machine import this_machine
from llm_parity.pipeline.planning import naming, preflight
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.planning.trust import remember_as_own
from llm_parity.records import capture_folder
from llm_parity.records.capture import Answers, Capture, Failure
from llm_parity.records.case import Case
from llm_parity.records.coverage import Kernel
from llm_parity.records.evidence import Evidence
from llm_parity.records.identity import settings_digest
from llm_parity.records.report import CaseResult, EngineIdentity
from llm_parity.system import cache, hardware, secrets
from llm_parity.system.progress import Say, notices_only

if TYPE_CHECKING:
    from llm_parity.measure.references import References
    from llm_parity.pipeline.planning.prepare import ReadyCase

_LOG_LIMIT = 4 * 2**20
_WHOLE = Scope()


@dataclass(frozen=True)
class Finished:
    result: CaseResult
    log: str


class Session:
    """One engine is alive at a time. What needs torch is imported late, so that the engine starts meanwhile."""

    def __init__(self, say: Say = notices_only) -> None:
        self.say = say
        self._calibration = calibration.of_this_machine()
        self.limits = calibration.limits_of(self._calibration)
        self._engine: Engine | None = None
        self._engine_key = ""
        self._resources, self._reservation = contextlib.ExitStack(), contextlib.ExitStack()
        self._gpus: tuple[str, ...] = ()
        self._gpu_need: hardware.GpuNeed | None = None
        self._last_gpus: tuple[str, ...] = ()
        self._references: References | None = None
        self._gave_nan = False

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

            self._references = None
            free_gpu_memory()
        self._reservation.close()
        self._gpus = ()

    def engine_for(self, case: Case) -> Engine:
        key = engine_key(case)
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

    def identify(self, case: Case) -> EngineIdentity:
        """The engine that would run the case now. Unknown where it does not start."""
        try:
            return self.engine_for(case).identify(case)
        except (EngineFailure, SetupError, InputError):
            return EngineIdentity(name=naming.engine_name(case))

    def prepare(self, case: Case, for_reference: bool = True) -> ReadyCase:
        naming.without_secrets(case)  # So that no message from here on can show one.
        remember_as_own(case)
        self.require_ready(case)
        preflight.require_disk([case])
        from llm_parity.pipeline.planning.prepare import prepare
        from llm_parity.reference.device import require_device

        if for_reference and case.reference_device:
            require_device(case.reference_device)
        return prepare(case, self.say)

    def load(self, ready: ReadyCase, fresh: bool = False, say: Say | None = None) -> LoadedEngine:
        """`fresh` rules out a model that is loaded already."""
        from llm_parity.pipeline.record.asking import deployment_for

        engine, need = self.engine_for(ready.case), preflight.gpu_need(ready.case)
        if self._gpus and need != self._gpu_need:
            self.release()
        if need and not self._gpus:
            self.say("Waiting for a free GPU")
            # With the same GPUs as last time, the engine need not be imported again.
            self._gpus = tuple(self._reservation.enter_context(hardware.reserve_gpus(need, self._last_gpus)))
            self._gpu_need, self._last_gpus = need, self._gpus
        (say or self.say)("Loading the engine")
        # NaN stays in vLLM's KV cache, and would be blamed on the next case.
        fresh, self._gave_nan = fresh or self._gave_nan, False
        return engine.load(deployment_for(ready, self._gpus), fresh)

    def record(
        self, ready: ReadyCase, folder: Path, scope: Scope = _WHOLE, fresh: bool = False, say: Say | None = None
    ) -> Capture:
        """A failure of the engine is a capture too."""
        from llm_parity.pipeline.planning.prepare import within_context
        from llm_parity.pipeline.record import recording
        from llm_parity.pipeline.record.turns import with_later_turns

        started, engine = time.monotonic(), self.engine_for(ready.case)
        outcome: Answers | Failure
        try:
            loaded = self.load(ready, fresh, say)
            ready = with_later_turns(within_context(ready, loaded.context, say or self.say), loaded)
            outcome = recording.record(ready, loaded, engine.traits, scope, folder, say or self.say)
            steps = (step for completion in outcome.completions for step in completion.top)
            self._gave_nan = any(math.isnan(value) for step in steps for value in step.values())
        except (EngineFailure, SetupError, InputError, OSError) as error:
            outcome = recording.failure_of(error)
        log = engine.log.read_bytes()[-2 * _LOG_LIMIT :].decode(errors="replace")
        return capture_of(ready.case, outcome).but(
            engine=engine.identity(),
            eager_only=engine.traits.scheduler and not engine.identity().compiled,
            calibration=self._calibration,
            checkpoints=ready.files.provenance(),
            workload=ready.workload,
            seconds=time.monotonic() - started,
            log=secrets.scrub_engine_output(log)[-_LOG_LIMIT:],
            files=capture_folder.seals_in(folder),
            folder=folder,
        )

    def references(self, ready: ReadyCase, kernels: tuple[Kernel, ...] | None = None) -> References:
        from llm_parity.measure.reference_plan import decide
        from llm_parity.measure.references import references_for

        plan = decide(ready.case, ready.files, bool(self._gpus), self.say, kernels)
        self._references = references_for(plan, ready.case.reference_device, self._gpus, self._references)
        return self._references

    def build_references(self, ready: ReadyCase) -> None:
        """The engine keeps one core busy, so this is free. A failure here comes again where it is reported."""
        from llm_parity.reference.case_files import has_own_kernels

        if has_own_kernels(ready.case, ready.files.engine_model):
            return  # They follow the kernels, which the engine has yet to choose.
        references = self.references(ready)
        for reference in filter(None, (references.truth, references.unquantised)):
            for request in ready.workload.requests:
                reference.variant(request.adapter)

    def run(self, case: Case, scope: Scope = _WHOLE, fresh: bool = False) -> Finished:
        """Never raises for the case's sake: bad input gives `inconclusive`, so that other cases go on."""
        started = time.monotonic()
        try:
            self.warm_up(case)
            ready = self.prepare(case)
        except (InputError, SetupError, OSError) as error:
            return refused(case, error)
        done = self.run_ready(ready, scope, fresh)
        return Finished(done.result.but(seconds=round(time.monotonic() - started, 1)), done.log)

    def run_ready(self, ready: ReadyCase, scope: Scope = _WHOLE, fresh: bool = False) -> Finished:
        """Record, measure and judge, in a row."""
        try:
            with cache.scratch() as folder:
                with ThreadPoolExecutor(1) as meanwhile:
                    if not hardware.gpus():  # On a GPU, the reference gets what room the engine leaves.
                        meanwhile.submit(self.build_references, ready)
                    capture = self.record(ready, folder, scope, fresh)
                result = self.conclude(ready, capture)
        except (InputError, SetupError, OSError) as error:
            return refused(ready.case, error)
        if scope.explain and ready.case.ranks > 1 and result.evidence.blocks:
            result = self._with_rank(ready, result, capture)
        return Finished(result, capture.log)

    def conclude(self, ready: ReadyCase, capture: Capture) -> CaseResult:
        from llm_parity.pipeline.concluding import conclude

        return conclude(capture, ready.files, self.references(ready, capture.kernels), self.limits, self.say)

    def _with_rank(self, ready: ReadyCase, result: CaseResult, capture: Capture) -> CaseResult:
        """A block's output is summed over the ranks, so only a look inside can name one."""
        from llm_parity.pipeline.explain.within_block import narrow

        if result.first_fault:
            with contextlib.suppress(EngineFailure, SetupError):  # The verdict stands without it.
                reference = self.references(ready, capture.kernels).truth
                parts = narrow(ready, self.load(ready), reference, result.first_fault, self.limits)
                return result.but(findings=(*result.findings, *parts))
        return result


def engine_key(case: Case) -> str:
    """Equal for cases that one engine process can serve."""
    named = (case.engine, case.engine_python, case.engine_env, case.launch, case.served_model)
    return cache.digest(*named, case.ranks, case.no_install)


def capture_of(case: Case, outcome: Answers | Failure) -> Capture:
    return Capture(
        case=naming.without_secrets(case),
        settings=settings_digest(case),
        engine=EngineIdentity(name=naming.engine_name(case)),
        hardware=this_machine(),
        outcome=outcome,
    )


def unstarted(case: Case, problem: Exception | str) -> Capture:
    """The capture of a case that could not be started."""
    message = (cache.full_disk() or describe(problem)) if isinstance(problem, OSError) else str(problem)
    naming.without_secrets(case)
    return capture_of(case, Failure(verdict="inconclusive", message=secrets.scrub(message)))


def result_of_unstarted(capture: Capture) -> Finished:
    from llm_parity.checks.verdict import unjudged
    from llm_parity.pipeline.concluding import result_of

    assert isinstance(capture.outcome, Failure)
    return Finished(result_of(capture, unjudged("set-up", capture.outcome), Evidence()), "")


def refused(case: Case, problem: Exception | str) -> Finished:
    return result_of_unstarted(unstarted(case, problem))
