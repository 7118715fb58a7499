"""The object that the `parity` fixture gives a test."""

import warnings
from os import fspath
from pathlib import Path
from typing import Any, Self

import pytest

from llm_parity.engines.registry import config_of
from llm_parity.errors import InputError, UnsuitedError
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.outcomes import Finished
from llm_parity.pipeline.planning import naming, preflight
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Location, Names, Options, names
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.pipeline.session import Session
from llm_parity.records import known_faults
from llm_parity.records.case import Case
from llm_parity.records.report import PLANTED, CaseResult
from llm_parity.report.diagnosis import diagnosis
from llm_parity.report.plain_text import printable
from llm_parity.suite.cases import Asked, with_command_line
from llm_parity.suite.gathering import run_folder_of
from llm_parity.system import cache, hardware


class Runner:
    """One for each pytest process."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        named, usual = config.getoption("parity_known_faults"), config.getini("parity_known_faults")
        try:
            run_folder_of(config)
            path = Path(named) if named else config.rootpath / usual if usual else None
            self.faults = known_faults.load(path) if path else []
            self._session = Session()
        except InputError as error:
            pytest.exit(f"llm-parity: {printable(str(error))}", returncode=pytest.ExitCode.USAGE_ERROR)
        for doubt in known_faults.doubts(self.faults):
            warnings.warn(printable(doubt), pytest.PytestConfigWarning, stacklevel=1)
        self._stand_ins: dict[str, Finished] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._session.engines.close()

    def run(self, case: Case) -> Finished:
        """Run a case, or recall it. One model that stands in for several runs each case once."""
        key = cache.digest(case.but(stand_in_for=None).model_dump())
        if not case.stand_in_for or key not in self._stand_ins:
            done = run_case(self._session, case)
            if hardware.gpus():
                self._session.engines.release()  # Another xdist worker may be waiting for the GPU.
            if case.stand_in_for:
                self._stand_ins[key] = done
            return done
        done, stored = self._stand_ins[key], naming.without_secrets(case)
        result = done.result.but(id=naming.case_id(case), model=naming.model_name(case), case=stored)
        return Finished(result.but(stand_in_for=case.stand_in_for, seconds=0.0), done.log)


class Checker:
    def __init__(self, runner: Runner, asked: Asked | None, results: list[Any], left_out: list[Any]) -> None:
        self._runner, self._asked, self._results, self._left_out = runner, asked, results, left_out

    def check(
        self, model: Location | None = None, *, expect: Names = "pass", name: str | None = None, **options: Any
    ) -> CaseResult:
        """Fail the test, with the diagnosis, unless the verdict is `expect`. A known fault is an expected failure."""
        expected = names(expect)
        results = [self._run(case, expected) for case in self._plan(model, name, options)]
        if wrong := [result for result in results if result.verdict not in expected and not result.known_fault]:
            start = "" if expected == ["pass"] else f"Expected {' or '.join(expected)}.\n"
            pytest.fail(start + "\n".join(map(diagnosis, wrong)), pytrace=False)
        if known := next((result for result in results if result.verdict not in expected), None):
            pytest.xfail(f"known fault: {known.known_fault}")
        return results[0]

    def _plan(self, model: Location | None, name: str | None, options: dict[str, Any]) -> list[Case]:
        asked = self._asked if model is None else Asked(fspath(model), {})
        problem = "parity.check() needs a model: pass one, or mark the test with pytest.mark.parity(model)."
        try:
            if asked is not None:
                merged = with_command_line(self._runner.config, asked.options | options)
                cases = plan(asked.model, Options(**merged), name)
                _require_heads_to_split(cases[0])
                return self._within_this_machine([case.but(stand_in_for=asked.stand_in_for) for case in cases])
        except InputError as error:
            problem = printable(str(error))
            if isinstance(error, UnsuitedError) and asked and asked.optional:
                self._left_out.append((None, problem))
                pytest.skip(problem)
        pytest.fail(problem, pytrace=False)

    def _within_this_machine(self, cases: list[Case]) -> list[Case]:
        """Leave out what this machine cannot run.

        Also under --require, which is about the checks of the cases that run.
        """
        kept, reason = [], None
        for case in cases:
            if reason := preflight.beyond_this_machine(case):
                self._left_out.append((naming.case_id(case), reason))
            else:
                kept.append(case)
        return kept or pytest.skip(f"Left out. {reason}")

    def _run(self, case: Case, expected: list[str]) -> CaseResult:
        done = self._runner.run(case)
        result = known_faults.apply(self._runner.faults, done.result)
        if result.verdict in expected and result.verdict != "pass":
            result = done.result.but(known_fault=PLANTED)
        self._results.append((result.model_dump_json(), done.log))
        return result


def _require_heads_to_split(case: Case) -> None:
    ranks = config_of(case).ranks
    if ranks == 1:
        return
    config = resolve(case, download=False).original.config
    heads = config.get("num_attention_heads") or config.get("n_head") or ranks
    if heads % ranks:
        raise UnsuitedError(f"The model's {heads} heads cannot be split over {ranks} ranks.")
