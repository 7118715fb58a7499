"""Tells a user that a failure is one of the engine's known bugs. The case still fails."""

import functools
from fnmatch import fnmatchcase
from pathlib import Path

from llm_parity.engines.registry import at_release
from llm_parity.pipeline.planning import naming
from llm_parity.records import known_faults
from llm_parity.records.finding import info
from llm_parity.records.known_faults import KNOWN_BUG, KnownFault
from llm_parity.records.report import CaseResult


@functools.cache
def _shipped() -> list[KnownFault]:
    return known_faults.load(Path(__file__).parents[2] / "known-faults.toml")


def with_known_bug(result: CaseResult, model_type: str) -> CaseResult:
    if result.verdict == "pass" or result.whose in ("files", "settings"):
        return result
    bug = next((fault for fault in _shipped() if _is_met(fault, result, model_type)), None)
    if bug is None:
        return result
    parts = [
        bug.summary,
        bug.report and f"Its report: {bug.report}",
        bug.fixed_in and f"It is fixed in {bug.fixed_in}.",
    ]
    note = info("known-faults", KNOWN_BUG, " ".join(filter(None, parts)))
    result = result.but(findings=(*result.findings, note))
    if bug.fixed_in and result.engine.name == bug.engine:
        return result.but(next_step=naming.command_for(at_release(result.case, bug.fixed_in)))
    return result


def _is_met(fault: KnownFault, result: CaseResult, model_type: str) -> bool:
    """The entries name models by their type. A cause that is named is the same bug in any scenario."""
    engine = result.engine
    if fault.engine not in (engine.name, engine.name.removesuffix("-serve")):
        return False
    if fault.device not in (None, engine.device) or not fault.has_version(result) or not fault.shows_in(result):
        return False
    is_named = any(error.is_cause and error.code == fault.code for error in result.errors)
    patterns = [
        f"{pattern.rpartition('/')[0]}/*" if is_named and "/" in pattern else pattern for pattern in fault.cases
    ]
    names = [model_type, *([f"{model_type}+images"] if "images" in result.checks else [])]
    ids = [f"{name}/{result.format}/{engine.name}/{result.dtype}/{result.scenario}" for name in names]
    return any(fnmatchcase(case_id, pattern) for case_id in ids for pattern in patterns)
