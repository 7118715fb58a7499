"""The whole search, stage by stage. Its result is worth having after each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_parity.bisect import history, layers, options, repro
from llm_parity.bisect.fault import Fault
from llm_parity.bisect.issue import issue_text
from llm_parity.bisect.pooling import shrink_pooling
from llm_parity.bisect.trials import OutOfTimeError, Trials
from llm_parity.bisect.workload import Shrinker
from llm_parity.engines.protocol import EngineFailure, ProbeFailure
from llm_parity.engines.registry import in_eager_mode, switches_of_compiler, traits_of
from llm_parity.errors import SetupError
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.planning.naming import without_secrets
from llm_parity.pipeline.planning.stored import stored_case, what_has_changed
from llm_parity.pipeline.session import Session
from llm_parity.records import bisection
from llm_parity.records.bisection import Bisection, Boundary
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from llm_parity.records.workload import Tokens, Workload
from llm_parity.reference.images import processor_for
from llm_parity.system.files import write_whole
from llm_parity.system.progress import Milestone

_FIRST_TRIES, _REPEATS = 5, 4


class Investigation:
    def __init__(self, session: Session, result: CaseResult, out: Path, seconds: float) -> None:
        self._session, self._result, self._out = session, result, out
        self._trials = Trials(session, Fault.of(result), seconds)
        self._original = self._case = stored_case(result)
        self._last = result
        self.bisection = Bisection(
            case_id=result.id, verdict=result.verdict, first_fault=result.first_fault, case=without_secrets(self._case)
        )
        for finding in what_has_changed(result, self._case):
            self._note(finding.message)

    def _note(self, text: str) -> None:
        self.bisection = self.bisection.but(notes=(*self.bisection.notes, text))

    def _set(self, **changes: Any) -> None:
        self.bisection = self.bisection.but(**changes)

    def run(self, points: history.Versions | history.Commits | None = None) -> Bisection:
        stages: list[Callable[[], None]] = [self._minimise, self._options, self._confirm, self._compiler]
        try:
            if self._reproduce():
                for stage in stages:
                    stage()
            if points:
                self._history(points)
            if self.bisection.reproduced:
                self._prove()
                self._check_repro()
            self._set(complete=True)
        except OutOfTimeError:
            self._note(
                "The time budget ran out. Run the same command again: it goes on from the trials that are cached."
            )
        finally:
            self._write()
        return self.bisection

    def _reproduce(self) -> bool:
        for tries in range(1, _FIRST_TRIES + 1):
            outcome, result = self._trials.live("reproduce", "the case as it ran", self._case, fresh=tries > 1)
            self._trials.remember_for(result)
            if outcome == "hit":
                self._last = result
                self._set(reproduced=True)
                if tries > 1:
                    self._measure_rate(misses=tries - 1, repeats=2 * _REPEATS)
                return True
            if outcome != "clean":
                break
        self._set(rate=0.0)
        self._note(f"The fault did not show again in {tries} tries; the last verdict was {result.verdict}.")
        return False

    def _measure_rate(self, misses: int, repeats: int) -> None:
        hits = 1 + sum(self._trials.quick("rate", "the same again", self._case) == "hit" for _ in range(repeats))
        self._set(rate=round(hits / (1 + misses + repeats), 2))
        self._trials.allow_for(hits / (1 + misses + repeats))

    def _minimise(self) -> None:
        if self._trials.fault.kind in ("load-failed", "unsupported") and self._case.workload:
            # No request was reached. One for each adapter keeps the deployment the same.
            firsts = {request.adapter: request for request in self._case.workload.requests}.values()
            requests = tuple(r.but(input=Tokens(token_ids=r.token_ids[:1])).with_task(max_tokens=1) for r in firsts)
            workload = self._case.workload
            self._case = self._case.but(workload=workload.but(requests=requests, pooling=workload.pooling[:1]))
            return

        def fails(change: str, workload: Workload) -> bool:
            if hit := self._trials.run("workload", change, self._case.but(workload=workload)) == "hit":
                self._case = self._case.but(workload=workload)
            return hit

        assert self._case.workload is not None
        files = prepare_case(self._session, self._case).files
        if self._case.workload.pooling:
            shrink_pooling(self._case.workload, fails, files.tokenizer)
            return
        failing = {request for symptom in self._result.symptoms for request in symptom.requests}
        suspected = self._result.workload.parts_of(failing) if self._result.workload else []
        shrinker = Shrinker(self._case.workload, fails)
        if shrinker.shrink(suspected).with_images:
            shrinker.shrink_images(processor_for(files.sources.original, self._case.trust_remote_code))

    def _options(self) -> None:
        before, needs = self._case, []
        for name, move in options.moves(self._case, traits_of(self._case).sets_dtype):
            if (moved := move(self._case)) is None:
                continue
            outcome = self._trials.run("options", f"without {name}", moved)
            if outcome == "hit":
                self._case = moved
            elif (
                outcome == "other"
                and (as_it_ran := move(self._original))
                and self._trials.run("options", f"without {name}, as it ran", as_it_ran) == "hit"
            ):
                continue  # The smallest case only just shows the fault, and now shows it elsewhere first.
            elif outcome == "skipped":
                self._note(f"Whether the fault needs {name} is unknown: the case could not be judged without it.")
            else:
                needs.append(name)
                self._set(needs=tuple(needs))
        if before.workload != self._case.workload:
            self._minimise()

    def _compiler(self) -> None:
        """Switch off each pass and custom operator by itself. The smallest case keeps them, and so its defaults."""
        for name, switch in switches_of_compiler(self._last.engine):
            case = switch(self._case)
            if case and self._trials.run("options", f"without {name}", case) == "clean":
                self._set(needs=(*self.bisection.needs, name))

    def _confirm(self) -> None:
        """Run the smallest case again.

        A loaded engine keeps state, so the result counts only if a fresh one shows it too.
        """
        for _ in range(1 if self.bisection.rate is None else _FIRST_TRIES * 2):
            outcome, result = self._trials.live("confirm", "on a fresh engine", self._case, fresh=True)
            if outcome == "hit":
                self._last = result
                self._set(findings=tuple(result.errors))
                if self.bisection.rate is None and self._trials.fault.kind in ("numeric", "text"):
                    self._measure_rate(misses=0, repeats=_REPEATS)
                    if self.bisection.rate != 1:  # A miss may have misled the search, so it runs again, with retries.
                        self._start_again()
                return
        if self._trials.always_fresh:
            self._case = self._original
            self._note("No smaller case held up on a fresh engine, so this is the case as it ran.")
            return
        self._note("The fault depends on what the engine did before, so every trial got a fresh one.")
        self._trials.always_fresh = True
        self._case = self._original
        self._measure_rate(misses=0, repeats=_REPEATS)
        self._start_again()

    def _start_again(self) -> None:
        self._set(needs=())
        self._minimise()
        self._options()
        self._confirm()

    def _history(self, points: history.Versions | history.Commits) -> None:
        def on_boundary(boundary: Boundary) -> None:
            self._set(boundary=boundary)

        if outcome := history.search(points, self._trials, self._case, on_boundary):
            self._note(outcome.reason)
            self._set(alike_at_both_ends=outcome.is_an_answer)

    def _prove(self) -> None:
        first = self._result.first_fault
        if not first or self._last.checks.get("layers") == "not-run" or self._trials.fault.kind != "numeric":
            return
        if not traits_of(self._case).forced_tokens or self._last.engine.compiled:
            return
        if not self._result.workload or self._result.workload.pooling or self._last.checks.get("images") == "failed":
            return  # Only a language model's rows can be replaced.
        # The smallest case was cut for the first fault, and may not show a second.
        others = {block.name for block in self._result.evidence.blocks if block.faulty}
        named = {finding.where for finding in self._last.errors}
        covers = others <= named or any(finding.code == "more-blocks" for finding in self._last.errors)
        try:
            # Only where the logits are wrong can putting them right prove anything.
            case = self._case if covers and self._last.checks.get("logits") == "failed" else self._original
            case = in_eager_mode(case) if self._result.engine.compiled else case
            self._set(layers=tuple(layers.prove(self._session, case, first, self._trials.require_time)))
        except (EngineFailure, ProbeFailure, SetupError) as error:
            self._note(f"The blame could not be tested: {error}")

    def _check_repro(self) -> None:
        self._trials.require_time()
        self._write()
        self._session.engines.close()
        self._session.say(Milestone("[repro] Running repro.py"))
        confirmed = repro.confirm(self._out / bisection.REPRO, self._case, self._last.engine)
        self._set(repro_confirmed=confirmed)
        if confirmed is False:
            self._note(
                "repro.py does not show this fault: its checks are simpler than the harness's. Use `parity rerun`."
            )

    def _write(self) -> None:
        case: Case = without_secrets(self._case)
        assert case.workload is not None
        self._set(case=case, requests=case.workload.requests, trials=tuple(self._trials.log))
        write_whole(self._out / bisection.RESULT, self.bisection.model_dump_json(indent=1))
        prepared = prepare_case(self._session, self._case)
        script = repro.script(
            prepared, self._last.engine, self._trials.fault, self._session.limits, self.bisection.layers
        )
        write_whole(self._out / bisection.REPRO, script)
        write_whole(
            self._out / bisection.ISSUE,
            issue_text(self.bisection, self._last, repro.arguments_of(prepared, self._last.engine), script),
        )
