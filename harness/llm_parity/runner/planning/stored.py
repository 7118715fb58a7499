"""A case as a run folder keeps it, ready to run again."""

from llm_parity.checkpoints.find import absolute
from llm_parity.engines.registry import traits_of
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding, listing, warning
from llm_parity.records.report import CaseResult
from llm_parity.runner.planning.naming import with_secrets
from llm_parity.runner.planning.sources import resolve


def stored_case(result: CaseResult, engine: str | None = None, engine_python: str | None = None) -> Case:
    """With the very requests that it ran, whatever has become of the prompt file or the default prompts."""
    case = with_secrets(result.case).but(workload=result.workload or result.case.workload)
    if engine or engine_python:
        python = engine_python and absolute(engine_python)
        case = case.but(engine=engine or "vllm", engine_python=python, launch=None)
    traits_of(case)
    return case


def changed_files(result: CaseResult, case: Case) -> list[Finding]:
    now = {(found.role, found.source): found for found in resolve(case).provenance()}
    findings = []
    for then in result.checkpoints:
        if (current := now.get((then.role, then.source))) is None:
            continue
        names = sorted(n for n in then.files.keys() | current.files.keys() if then.files.get(n) != current.files.get(n))
        if names:
            moved = f" Its revision was {then.revision}." * (then.revision != current.revision)
            text = f"The files of the {then.role} {then.source} have changed since the run: {listing(names)}.{moved}"
            findings.append(warning("checkpoint", "files-changed", text))
    return findings
