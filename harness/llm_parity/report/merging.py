"""Several run folders as one report."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from llm_parity.records.identity import key_of
from llm_parity.records.report import CaseResult, Report
from llm_parity.report.changes import with_changes
from llm_parity.report.history import Row, row_of

Run = tuple[Path, Report]


@dataclass(frozen=True)
class _Result:
    folder: Path
    report: Report
    case: CaseResult

    def is_of(self, case: CaseResult) -> bool:
        return self.case.hardware.kind == case.hardware.kind and not key_of(self.case).difference_from(key_of(case))


def merge(runs: list[Run], baseline: Report | None = None) -> tuple[Report, dict[str, Path]]:
    """Also gives each case's folder. Of one case on one kind of hardware, the latest result counts."""
    runs = sorted(runs, key=lambda run: run[1].started)
    named = _by_case(runs)
    latest = {name: results[-1] for name, results in named.items()}
    ids = {result.case.id for result in latest.values()}
    merged = runs[-1][1].but(
        cases=tuple(result.case.but(id=name) for name, result in latest.items()),
        pending=tuple(dict.fromkeys(name for _, report in runs for name in report.pending if name not in ids)),
        left_out=tuple(dict.fromkeys(item for _, report in runs for item in report.left_out if item.case not in ids)),
        comparison=runs[0][1].comparison if len(runs) == 1 else None,
        title=", ".join(dict.fromkeys(report.title for _, report in runs)),
    )
    owners = {result.report.id: result.report for result in latest.values()}
    names_by_id = defaultdict(list)
    for name, result in latest.items():
        names_by_id[result.case.id].append(name)

    def rows(report: Report) -> list[Row]:
        """Under the names that their cases have here."""
        found = []
        for case in report.cases:
            name = next((name for name in names_by_id[case.id] if latest[name].is_of(case)), case.id)
            found.append(replace(row_of(report, case), case=name))
        return found

    earlier = [rows(report) for _, report in runs if report.cases and report.id not in owners]
    if baseline or earlier:
        computed = with_changes(merged, earlier, rows(baseline) if baseline else None)
        merged = computed.but(trends=computed.trends | merged.trends)
    else:
        renamed = {(result.report.id, result.case.id): name for name, result in latest.items()}
        compared = [report for report in owners.values() if report.baseline]
        merged = merged.but(
            baseline=", ".join(dict.fromkeys(report.baseline or "" for report in compared)) or None,
            baseline_title="; ".join(
                dict.fromkeys(report.baseline_title for report in compared if report.baseline_title)
            ),
            changes=tuple(
                change.but(case=renamed.get((report.id, change.case), change.case))
                for report in owners.values()
                for change in report.changes
                if report.baseline or not compared
            ),
            trends={
                renamed.get((report.id, name), name): points
                for report in owners.values()
                for name, points in report.trends.items()
            },
            loss_accepted=not any(report.lost_coverage for report in owners.values()),
        )
    return merged, {name: result.folder for name, result in latest.items()}


def _by_case(runs: list[Run]) -> dict[str, list[_Result]]:
    """Where several cases have one id, their names say what tells them apart."""
    by_id: dict[str, list[list[_Result]]] = defaultdict(list)
    for folder, report in runs:
        for case in report.cases:
            cases = by_id[case.id]
            results = next((results for results in cases if all(result.is_of(case) for result in results)), None)
            if results is None:
                cases.append(results := [])
            results.append(_Result(folder, report, case))
    named = {}
    for case_id, cases in by_id.items():
        kinds = [results[0].case.hardware.kind for results in cases]
        numbers: Counter[str] = Counter()
        for kind, results in zip(kinds, cases, strict=True):
            numbers[kind] += 1
            name = f"{case_id} on {kind}" if len(set(kinds)) > 1 else case_id
            named[f"{name} ({numbers[kind]})" if numbers[kind] > 1 else name] = results
    return named
