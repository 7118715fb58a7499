"""Fills in what earlier releases did not store. Only here is a finding's message read for its facts."""

import re

from llm_parity.records.coverage import Coverage, level_of
from llm_parity.records.finding import Finding
from llm_parity.records.identity import settings_digest
from llm_parity.records.report import CaseResult, Report


def up_to_date(report: Report) -> Report:
    return report.but(cases=tuple(c if "coverage" in c.model_fields_set else _with_coverage(c) for c in report.cases))


def _with_coverage(result: CaseResult) -> CaseResult:
    checks_run = [name for name, state in result.checks.items() if state != "not-run"]
    if any(finding.code == "partly-replayed" for finding in result.findings):
        checks_run = [name for name in checks_run if name != "layers"]
    return result.but(
        coverage=Coverage(level=level_of(checks_run), positions_asked=None, positions_compared=None),
        settings=settings_digest(result.case),
        findings=tuple(map(_with_typed_fields, result.findings)),
    )


def _with_typed_fields(finding: Finding) -> Finding:
    if finding.code == "not-run":
        return finding.but(reason=finding.message.removeprefix("Did not run: ").removesuffix("."))
    if finding.code in ("adapter-ignored", "adapter-leaked"):
        return finding.but(is_cause=True)
    ending = re.search(r"\w+(Error|Exception)\b|SIG[A-Z]+|hung", finding.message)
    return finding.but(ending=ending[0]) if ending and finding.check == "engine" else finding
