"""What changed since the baseline."""

from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import get_args

from llm_parity.records.finding import FAILURES
from llm_parity.records.report import Change, ChangeKind, Report, TrendPoint
from llm_parity.report.history import Row, rows_of

_RECENT = 8
_FLIPS = 3  # Two are a break and its fix.
_DRIFT = {"kl_ratio": 2.0, "block_score": 1.4}  # Another thread count or batch shape moves them by less.


def with_changes(report: Report, earlier: list[list[Row]], baseline: list[Row] | None = None) -> Report:
    """`earlier` has comparable runs, oldest first. The last is the baseline, unless one is named."""
    now, past = rows_of(report), defaultdict(list)
    for row in (row for run in earlier for row in run):
        past[row.case, row.hardware].append(row)
    baseline = baseline if baseline is not None else earlier[-1] if earlier else []
    before = {(row.case, row.hardware): row for row in baseline}
    changes = [
        _change(row, before.get((row.case, row.hardware)), past[row.case, row.hardware][-_RECENT:]) for row in now
    ]
    ran, machines = {row.case for row in now}, {row.hardware for row in now}
    changes += [
        Change(case=row.case, kind="missing", detail="It ran in the baseline, and did not run now.")
        for row in baseline
        if row.case not in ran and row.hardware in machines
    ]
    trends = {
        row.case: tuple(
            TrendPoint(started=one.started, version=one.engine_version, verdict=one.verdict, kl_ratio=one.kl_ratio)
            for one in (*past[row.case, row.hardware], row)
        )
        for row in now
        if past[row.case, row.hardware]
    }
    changes.sort(key=lambda change: get_args(ChangeKind).index(change.kind))
    return report.but(changes=tuple(changes), trends=trends, baseline=baseline[0].run if baseline else None)


def _change(now: Row, before: Row | None, recent: list[Row]) -> Change:
    kind, detail = _classify(now, before, recent)
    if before and before.engine_version != now.engine_version and kind != "unchanged":
        detail += f" The engine went from {before.engine_version} to {now.engine_version}."
    return Change(case=now.case, kind=kind, detail=detail.strip())


def _classify(now: Row, before: Row | None, recent: list[Row]) -> tuple[ChangeKind, str]:
    fails = now.verdict in FAILURES
    how = (
        f"{now.verdict}{f' at {now.first_fault}' if now.first_fault else ''}{' (known fault)' * bool(now.known_fault)}."
    )
    if before is None:
        return "new", how
    failed = before.verdict in FAILURES
    lost = [name for name in before.checks_run.split(",") if name and name not in now.checks_run.split(",")]
    same_failure = failed and (before.verdict, before.first_fault) == (now.verdict, now.first_fault)
    if lost and (not fails or same_failure):
        return "lost coverage", f"These checks ran before, and not now: {', '.join(lost)}."
    if now.verdict == "inconclusive" != before.verdict:
        return "lost coverage", f"It was {before.verdict}, and now there is no judgement."
    unchanged = [row.verdict in FAILURES for row in (*recent, now) if row.identity == now.identity]
    if sum(first != second for first, second in pairwise(unchanged)) >= _FLIPS:
        return (
            "flaky",
            f"With nothing changed, it failed in {sum(unchanged)} of the last {len(unchanged)} runs. Now: {how}",
        )
    if fails:
        no_longer_known = bool(before.known_fault) and not now.known_fault
        return ("still failing" if same_failure and not no_longer_known else "newly failing"), how
    if failed and now.verdict == "pass":
        return "fixed", f"It was {before.verdict}."
    for name, factor in _DRIFT.items():
        values = [value for row in recent or [before] if row.verdict == "pass" and (value := getattr(row, name))]
        current = getattr(now, name)
        if now.verdict == "pass" and values and current and current > max(1, factor * median(values)):
            return "drifting", f"It still passes, but {name} rose from {median(values):.2g} to {current:.2g}."
    return ("unchanged", "") if now.verdict == before.verdict else ("new", how)
