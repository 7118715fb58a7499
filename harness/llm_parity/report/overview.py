"""What an approver reads first, beside the headline: which engines were compared, and what quantising cost."""

import json
from dataclasses import dataclass

from llm_parity.records.report import CaseResult, Report
from llm_parity.report import diagnosis
from llm_parity.report.plain_text import one_line


@dataclass(frozen=True)
class ComparedEngines:
    first: str
    second: str
    case: CaseResult
    """The second engine's."""


def compared_engines(case: CaseResult, report: Report) -> ComparedEngines | None:
    """Name each engine by its version, and by the settings that the other does not have."""
    comparison = case.evidence.comparison
    first = next((other for other in report.cases if comparison and other.id == comparison.first_case), None)
    if first is None:
        return None

    def name(own: CaseResult, other: CaseResult) -> str:
        engine = own.engine
        settings = ", ".join(_differing(_settings(own), _settings(other)))
        version = diagnosis.version_of(engine.version, engine.commit)
        return one_line(f"{engine.name} {version}" + (f" with {settings}" if settings else ""))

    return ComparedEngines(name(first, case), name(case, first), case)


def _settings(result: CaseResult) -> dict[str, str]:
    case = result.case
    named = {"command": case.launch, "python": case.engine_python, "served model": case.served_model}
    every = case.engine_args | case.engine_env | {key: value for key, value in named.items() if value}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in every.items()}


def _differing(own: dict[str, str], other: dict[str, str]) -> list[str]:
    return [f"{key}={value:.80}" for key, value in own.items() if other.get(key) != value]


def changed_settings(now: CaseResult, before: CaseResult | None) -> str:
    """The history keeps only a digest of them. So without the earlier case, all that this one has are given."""
    own, earlier = _settings(now), _settings(before) if before else {}
    parts = _differing(own, earlier)
    parts += [f"no {key}" for key in earlier if key not in own]
    return one_line(f"It {'now has' if before else 'has'} {', '.join(parts) or 'the defaults'}.")


def costs(report: Report) -> list[tuple[CaseResult, str]]:
    """Return each quantised format's, once."""
    firsts = {(case.model, case.format): case for case in reversed(report.cases) if case.evidence.quantisation}
    return [(case, diagnosis.cost_lines(case)[0]) for case in reversed(firsts.values())]
