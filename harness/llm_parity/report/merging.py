"""Several run folders as one report."""

from collections import Counter
from pathlib import Path

from llm_parity.records.report import CaseResult, Report
from llm_parity.report.changes import with_changes
from llm_parity.report.history import rows_of

Run = tuple[Path, Report]


def merge(runs: list[Run], baseline: Report | None = None) -> tuple[Report, dict[str, Path]]:
    """Also gives each case's folder. A case that ran twice on one kind of hardware shows its later result."""
    runs = sorted(runs, key=lambda run: run[1].started)
    latest: dict[tuple[str, str], tuple[Path, Report, CaseResult]] = {}
    for folder, report in runs:
        latest |= {(case.id, case.hardware.kind): (folder, report, case) for case in report.cases}
    ids = Counter(name for name, _ in latest)
    owners = {report.id: report for _, report, _ in latest.values()}.values()
    merged = runs[-1][1].but(
        cases=tuple(case for _, _, case in latest.values()),
        pending=tuple(dict.fromkeys(name for _, report in runs for name in report.pending if name not in ids)),
        left_out=tuple(dict.fromkeys(item for _, report in runs for item in report.left_out if item.case not in ids)),
        title=", ".join(dict.fromkeys(report.title for _, report in runs)),
    )
    earlier = [rows_of(report) for _, report in runs if report.cases and report not in owners]
    if baseline or earlier:
        computed = with_changes(merged, earlier, rows_of(baseline) if baseline else None)
        merged = computed.but(trends=computed.trends | merged.trends)
    else:
        merged = merged.but(
            changes=tuple(change for report in owners for change in report.changes),
            trends={name: points for report in owners for name, points in report.trends.items()},
        )
    names = {key: key[0] if ids[key[0]] == 1 else f"{key[0]} on {key[1]}" for key in latest}
    cases = tuple(case.but(id=names[key]) for key, (_, _, case) in latest.items())
    return merged.but(cases=cases), {names[key]: folder for key, (folder, _, _) in latest.items()}
