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
    """Return one report, and each case's folder. Of one case on one kind of hardware, the latest result counts.

    Of the runs of one matrix or suite only the latest is shown, and the others are its baseline.
    """
    every = sorted(runs, key=lambda run: run[1].started)
    runs = [run for at, run in enumerate(every) if not any(_repeats(later, run[1]) for _, later in every[at + 1 :])]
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
        """Return the history's rows, under the names that their cases have here."""
        folders = []
        for case in report.cases:
            name = next((name for name in names_by_id[case.id] if latest[name].is_of(case)), case.id)
            folders.append(replace(row_of(report, case), case=name))
        return folders

    earlier = [rows(report) for _, report in every if report.cases and report.id not in owners]
    if baseline or earlier:
        repeated = [report for _, report in every if all(report is not shown for _, shown in runs)]
        lasts = {(report.title, report.hardware.kind): report for report in repeated}
        before = rows(baseline) if baseline else [row for report in lasts.values() for row in rows(report)] or None
        cases_before = [case for report in ([baseline] if baseline else lasts.values()) for case in report.cases]
        computed = with_changes(merged, earlier, before, baseline_cases=cases_before)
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


def _repeats(later: Report, earlier: Report) -> bool:
    """Return whether both are runs of one matrix or suite, with an engine, a dtype and a kind of hardware in common."""

    def setups(report: Report) -> set[tuple[object, ...]]:
        return {(*case.id.split("/")[-3:-1], case.hardware.kind) for case in report.cases}

    def is_of_a_matrix(report: Report) -> bool:
        return bool(report.changes) or report.unfinished

    if later.title != earlier.title:
        return False
    if is_of_a_matrix(later) and is_of_a_matrix(earlier):
        return not later.cases or bool(setups(later) & setups(earlier))
    # One suite may be run in parts, with -k, and those share no case.
    return later.title.startswith("pytest") and bool(
        {case.id for case in later.cases} & {case.id for case in earlier.cases}
    )


def _by_case(runs: list[Run]) -> dict[str, list[_Result]]:
    """Group the results by case. Where several cases have one id, their names say what tells them apart."""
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
