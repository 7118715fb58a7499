"""One run folder for a whole pytest run."""

from pathlib import Path

import pytest

from llm_parity.pipeline.run_writer import RunWriter, default_folder, new_report
from llm_parity.records import run_folder
from llm_parity.records.known_faults import NOW_PASSES
from llm_parity.records.report import CaseResult, LeftOut
from llm_parity.report import diagnosis
from llm_parity.report.plain_text import one_line


def run_folder_of(config: pytest.Config) -> Path | None:
    if not (named := config.getoption("parity_out")):
        return None
    run_folder.require_replaceable(Path(named))
    return Path(named)


class Gathering:
    def __init__(self, config: pytest.Config) -> None:
        report = new_report(" ".join(["pytest", *config.args]), [])
        self._folder = run_folder_of(config) or config.invocation_params.dir / default_folder(report)
        self._writer = RunWriter(report, self._folder)

    def add(self, stored: str, log: str) -> None:
        result = CaseResult.model_validate_json(stored)
        taken = [case.id for case in self._writer.report.cases if case.id.partition("#")[0] == result.id]
        self._writer.add(result.but(id=f"{result.id}#{len(taken) + 1}") if taken else result, log)

    def leave_out(self, case: str, reason: str) -> None:
        self._writer.update(left_out=(*self._writer.report.left_out, LeftOut(case=case, reason=reason)))

    def finish(self) -> None:
        self._writer.finish()

    def summary(self) -> list[str]:
        report = self._writer.report
        level = diagnosis.level_note(report.cases)
        fixed = [(case, finding) for case in report.cases for finding in case.findings if finding.code == NOW_PASSES]
        return [
            *diagnosis.left_out(report),
            *diagnosis.stand_ins(report),
            *(one_line(f"KNOWN FAULT NOW PASSES: {case.id}: {finding.message}") for case, finding in fixed),
            *dict.fromkeys(f"Engine: {diagnosis.engine_line(case)}" for case in report.cases),
            *filter(None, [level and f"The lowest pass is at {level}."]),
            f"Cases: {diagnosis.tally(report)}. Report: {self._folder / run_folder.PAGE}",
        ]
