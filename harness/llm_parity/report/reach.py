"""What a run covered, in words."""

from collections.abc import Iterable

from llm_parity.records.report import CaseResult
from llm_parity.report.plain_text import one_line


def covered(cases: Iterable[CaseResult]) -> str | None:
    """Return the longest sequence and the paths of all these cases together."""
    known = [case.coverage for case in cases if case.coverage.longest_sequence]
    if not known:
        return None
    longest = max(coverage.longest_sequence or 0 for coverage in known)
    paths = ", ".join(dict.fromkeys(path for coverage in known for path in coverage.paths))
    return one_line(f"sequences of up to {longest:,} tokens" + (f"; {paths}" if paths else ""))


def not_covered(cases: Iterable[CaseResult]) -> list[str]:
    """Return what no case of a model covered on an engine. The model is named where others' cases did cover it."""
    left: dict[tuple[str, str], list[str]] = {}
    for case in (case for case in cases if case.coverage.longest_sequence):
        own = case.coverage.not_covered
        key = case.model, case.engine.name
        left[key] = [text for text in left.get(key, own) if text in own]
    lines = []
    for (model, _), texts in left.items():
        for text in texts:
            is_common = all(text in others for (name, _), others in left.items() if name != model)
            lines.append(one_line(text if is_common else f"{model}: {text}"))
    return list(dict.fromkeys(lines))


def lines(cases: Iterable[CaseResult]) -> list[str]:
    cases = list(cases)
    if (summary := covered(cases)) is None:
        return []
    left = not_covered(cases)
    return [f"Covered: {summary}.", *(["Not covered:"] if left else []), *(f"  {text}" for text in left)]
