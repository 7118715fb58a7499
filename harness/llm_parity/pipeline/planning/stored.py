"""A case as a run folder keeps it, ready to run again."""

from llm_parity.checkpoints.find import absolute
from llm_parity.checkpoints.formats import FORMATS
from llm_parity.engines.launching import with_launch_args
from llm_parity.engines.registry import traits_of
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.naming import with_secrets
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.records.case import DEFAULT_ENGINE, DTYPES, Case
from llm_parity.records.finding import Finding, listing, warning
from llm_parity.records.identity import files_that_differ, settings_digest
from llm_parity.records.report import CaseResult
from llm_parity.workloads.scenarios import SCENARIOS


def stored_case(result: CaseResult, engine: str | None = None, engine_python: str | None = None) -> Case:
    """Return the case with the very requests that it ran, whatever has become of the prompts since."""
    case = result.case.but(workload=result.workload or result.case.workload)
    if engine or engine_python:
        python = engine_python and absolute(engine_python)
        case = case.but(engine=engine or DEFAULT_ENGINE, engine_python=python, launch=None, launch_folder=None)
    case = with_secrets(case)
    case = with_launch_args(case) if case.launch_args else case  # Its config file may have changed.
    _require_known_names(case)
    traits_of(case)
    return case


def _require_known_names(case: Case) -> None:
    named = (
        ("format", case.format, FORMATS),
        ("reference format", case.reference_format, FORMATS),
        ("dtype", case.dtype, DTYPES),
        ("scenario", case.scenario, SCENARIOS),
    )
    for kind, name, known in named:
        if name is not None and name not in known:
            raise InputError(f"The run folder has the {kind} {name!r}, which this release lacks. Upgrade llm-parity.")


def what_has_changed(result: CaseResult, case: Case) -> list[Finding]:
    now = {(provenance.role, provenance.source): provenance for provenance in resolve(case).provenance()}
    findings = []
    for then in result.checkpoints:
        if (current := now.get((then.role, then.source))) is None:
            continue
        if names := files_that_differ(then.files, current.files):
            moved = f" Its revision was {then.revision}." if then.revision != current.revision else ""
            text = f"The files of the {then.role} {then.source} have changed since the run: {listing(names)}.{moved}"
            findings.append(warning("checkpoint", "files-changed", text))
    if case.launch == result.case.launch and settings_digest(case) != result.settings:
        text = "A value that the run folder does not keep was taken from the environment, and is not the run's."
        findings.append(warning("engine", "settings-changed", text))
    return findings
