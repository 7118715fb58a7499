"""Fills in what earlier releases did not store. Only here is a finding's message read for its facts."""

import re

from llm_parity.records.coverage import Coverage, level_of
from llm_parity.records.finding import Finding
from llm_parity.records.identity import settings_digest
from llm_parity.records.report import CaseResult, Report
from llm_parity.records.symptoms import OUTPUT_CHECKS, symptom_of


def up_to_date(report: Report) -> Report:
    cases = (case if "coverage" in case.model_fields_set else _with_coverage(case) for case in report.cases)
    return report.but(cases=tuple(case if case.symptoms else _with_symptoms(case) for case in cases))


def _with_symptoms(result: CaseResult) -> CaseResult:
    """Add symptoms to an old result. Their requests were not kept, so these excuse no symptom that names any."""
    symptoms = []
    for finding in result.errors:
        symptom = symptom_of(finding)
        if finding.check in ("layers", "weights", *OUTPUT_CHECKS) and not finding.is_cause:
            is_within = result.first_fault and f"{finding.where}.".startswith(f"{result.first_fault}.")
            symptom = symptom.but(message="", module=result.first_fault if is_within else finding.where)
        symptoms.append(symptom)
    return result.but(symptoms=tuple(symptoms))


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
