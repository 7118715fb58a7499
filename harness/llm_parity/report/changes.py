"""What changed since the baseline."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import get_args

from llm_parity.records.finding import FAILURES, listing
from llm_parity.records.report import CaseResult, Change, ChangeKind, Report, TrendPoint
from llm_parity.records.symptoms import Symptom, not_caused_by
from llm_parity.report.diagnosis import version_of
from llm_parity.report.history import Row, rows_of, symptoms_in
from llm_parity.report.overview import changed_settings

_RECENT = 8
_FLIPS = 3  # Two are a break and its fix.
_DRIFT = {"kl_ratio": 2.0, "block_score": 1.4}  # Another thread count or batch shape moves them by less.
_ACCEPT = "If that is meant, run once with --accept-lost-coverage."
_OLD_MARK, _MARK = re.compile(r"~[0-9a-f]{6}(?=/)"), re.compile(r"~[^/]*")
Place = tuple[str, str]
"""A case's id, and the kind of hardware."""


def with_changes(
    report: Report,
    earlier: list[list[Row]],
    baseline: list[Row] | None = None,
    owed: Iterable[Row] = (),
    baseline_cases: Iterable[CaseResult] = (),
) -> Report:
    """Add what has changed. `earlier` has comparable runs, oldest first. The last is the baseline, unless one is named.

    `owed` has what was compared before the baseline, and must still be.
    """
    now = rows_of(report)
    baseline = baseline if baseline is not None else earlier[-1] if earlier else []
    past = _by_place((row for run in earlier for row in run), now)
    before, covered = _by_place(baseline, now), _by_place([*owed, *baseline], now)
    nothing_ran = all(row.level == "none" for row in now)
    changes, trends = [], {}
    cases_before = {case.id: case for case in baseline_cases}
    for row, case in zip(now, report.cases, strict=True):
        place = row.case, row.hardware
        same = [earlier for earlier in past[place] if not row.key.difference_from(earlier.key)]
        change = _change(row, next(iter(before[place]), None), same[-_RECENT:], covered[place])
        if before[place] and row.key.difference_from(before[place][0].key) == "other settings":
            change = change.but(detail=f"{change.detail} {changed_settings(case, cases_before.get(case.id))}")
        if (row.verdict == "inconclusive" or nothing_ran) and not report.loss_accepted:
            change = change.but(excusable=any(earlier.loss_accepted == "yes" for earlier in covered[place]))
        changes.append(change)
        if same:
            trends[row.case] = tuple(map(_trend_point, (*same, row)))
    ran, machines = {row.case for row in now}, {row.hardware for row in now}
    changes += [
        Change(case=case, kind="missing", detail=f"It ran before, and did not run now. {_ACCEPT}")
        for (case, hardware), rows in covered.items()
        if rows and case not in ran and hardware in machines
    ]
    changes.sort(key=lambda change: get_args(ChangeKind).index(change.kind))
    report = report.but(baseline=baseline[0].run if baseline else None, baseline_title=_title(baseline))
    return report.but(changes=tuple(changes), trends=trends)


def _engine(row: Row) -> str:
    return version_of(row.engine_version, row.engine_commit)


def _title(run: list[Row]) -> str:
    engines = ", ".join(dict.fromkeys(f"{row.engine} {_engine(row)}" for row in run))
    return f"the run of {run[0].started[:16].replace('T', ' ')} UTC, on {engines}" if run else ""


def _by_place(rows: Iterable[Row], now: list[Row]) -> dict[Place, list[Row]]:
    """Group earlier rows by case.

    The first release marked a taken id with a digest of all options. Such a row goes to its case's id of today.
    """
    ids = {row.case for row in now}
    marked = {_MARK.sub("", name): name for name in ids if "~" in name}
    places = defaultdict(list)
    for row in rows:
        if not row.settings and row.case not in ids and _OLD_MARK.search(row.case):
            row = replace(row, case=marked.get(_MARK.sub("", row.case), row.case))
        places[row.case, row.hardware].append(row)
    return places


def _trend_point(row: Row) -> TrendPoint:
    point = TrendPoint(started=row.started, version=row.engine_version, verdict=row.verdict, kl_ratio=row.kl_ratio)
    return point.but(commit=row.engine_commit)


def _change(now: Row, before: Row | None, recent: list[Row], covered: list[Row]) -> Change:
    kind, detail = _classify(now, before, recent, covered)
    if before and (difference := now.key.difference_from(before.key)):
        if kind not in ("newly failing", "lost coverage"):
            kind, detail = "new", _how(now)
        detail += f" Its id had {difference} in the baseline, where it was {before.verdict}."
    if before and _engine(before) != _engine(now) and kind != "unchanged":
        detail += f" The engine went from {_engine(before)} to {_engine(now)}."
    return Change(case=now.case, kind=kind, detail=detail.strip())


def _how(row: Row) -> str:
    where = f" at {row.first_fault}" if row.first_fault else ""
    return f"{row.verdict}{where}{' (known fault)' if row.known_fault else ''}."


def _loss(now: Row, covered: list[Row]) -> str | None:
    ran = now.checks_run.split(",")
    if lost := dict.fromkeys(name for row in covered for name in row.checks_run.split(",") if name not in ("", *ran)):
        return f"These checks ran before, and not now: {', '.join(lost)}. {_ACCEPT}"
    judged = [row.verdict for row in covered if row.verdict != "inconclusive"]
    if now.verdict == "inconclusive" and judged:
        return f"It was {judged[-1]}, and now there is no judgement. {_ACCEPT}"
    return None


def _news(now: Row, before: Row) -> str:
    """Return what is wrong in a failing case beyond what the baseline had."""
    earlier: dict[Symptom, set[int]] = defaultdict(set)
    for symptom in symptoms_in(before):
        earlier[symptom.but(requests=())].update(symptom.requests)
    new: list[Symptom] = []
    for symptom in symptoms_in(now):
        requests = earlier.get(symptom.but(requests=()))
        new += filter(None, [symptom if requests is None else symptom.without(requests)])
    if new := not_caused_by(symptoms_in(before), new):
        if not before.symptoms:
            return " The baseline does not tell how it failed, so it excuses nothing."
        return f" The baseline did not have: {listing(symptom.title for symptom in new)}."
    name = "block_score" if now.block_score and before.block_score else "kl_ratio"
    score, was = getattr(now, name), getattr(before, name)
    return (
        f" Its {name} rose from {was:.3g} to {score:.3g}."
        if score and was and score > _DRIFT[name] * max(was, 1)
        else ""
    )


def _classify(now: Row, before: Row | None, recent: list[Row], covered: list[Row]) -> tuple[ChangeKind, str]:
    fails, failed = now.verdict in FAILURES, before is not None and before.verdict in FAILURES
    same_place = failed and before and (before.verdict, before.first_fault) == (now.verdict, now.first_fault)
    news = _news(now, before) if before and same_place and not now.known_fault else ""
    same_failure = same_place and not news
    if now.known_fault:  # Its record accepts what it has lost before.
        covered = [before] if before else []
    if (not fails or same_failure) and (loss := _loss(now, covered)):
        return "lost coverage", loss
    if before is None:
        return "new", _how(now)
    unchanged = [row.verdict in FAILURES for row in (*recent, now) if row.identity == now.identity]
    if sum(first != second for first, second in pairwise(unchanged)) >= _FLIPS:
        count = f"{sum(unchanged)} of the last {len(unchanged)} runs"
        return "flaky", f"With nothing changed, it failed in {count}. Now: {_how(now)}"
    if fails:
        no_longer_known = bool(before.known_fault) and not now.known_fault
        return ("still failing" if same_failure and not no_longer_known else "newly failing"), _how(now) + news
    if failed and now.verdict == "pass":
        return "fixed", f"It was {before.verdict}."
    for name, factor in _DRIFT.items():
        values = [value for row in recent or [before] if row.verdict == "pass" and (value := getattr(row, name))]
        current = getattr(now, name)
        if now.verdict == "pass" and values and current and current > max(1, factor * median(values)):
            return "drifting", f"It still passes, but {name} rose from {median(values):.2g} to {current:.2g}."
    return ("unchanged", "") if now.verdict == before.verdict else ("new", _how(now))
