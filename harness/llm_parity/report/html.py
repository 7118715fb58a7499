"""The report as one page that works offline. A case's details are packed, and drawn only when it is opened."""

import base64
import gzip
import hashlib
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from llm_parity.records import bisection
from llm_parity.records.finding import FAILURES, worst
from llm_parity.records.report import CaseResult, Report
from llm_parity.report import bisect_summary, diagnosis, overview, reach, terms
from llm_parity.report.headline import headline
from llm_parity.report.merging import Run, merge
from llm_parity.report.plain_text import printable
from llm_parity.system import cache
from llm_parity.system.files import write_whole

_PAGE = Path(__file__).parent / "page"
_ALL_LOGS, _ONE_LOG = 3 * 2**20, 64 * 2**10
_SIGNS = {"pass": "✓", "fail": "✗", "known": "!", "open": "?", "skipped": "○"}
_NIGHTS, _LEADING, _MOST_SEARCHED = 14, 3, 8000


def state_of(case: CaseResult) -> str:
    return (
        "known"
        if case.known_fault
        else "fail"
        if case.verdict in FAILURES
        else "pass"
        if case.verdict == "pass"
        else "open"
    )


def anchor(case_id: str) -> str:
    return f"case-{cache.digest(case_id)[:10]}"


def write_page(runs: list[Run], path: Path, baseline: Report | None = None) -> Report:
    report, folders = merge(runs, baseline)
    log_limit = min(_ONE_LOG, _ALL_LOGS // max(1, len(report.cases)))
    order = list(_SIGNS)[1:4]
    cases = sorted(report.cases, key=lambda case: 0 if report.comparison else [*order, "pass"].index(state_of(case)))
    script = "\n".join((_PAGE / name).read_text("utf-8") for name in ("elements.js", "charts.js", "case.js", "page.js"))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template("page.html").render(
        report=report,
        headline=headline(report),
        cases=cases,
        packed={case.id: _pack(case, report, folders[case.id], log_limit) for case in cases},
        changes=[change for change in report.changes if change.kind != "unchanged"] if report.baseline else [],
        change_of={change.case: change.kind for change in report.changes} if report.baseline else {},
        state_by_id={case.id: state_of(case) for case in cases},
        compared=list(filter(None, (overview.compared_engines(case, report) for case in cases))),
        costs=overview.costs(report),
        matrix=_matrix(report),
        nights=_nights(report),
        engines=list({cache.digest(c.engine.but(settings={}, environment={})): c.engine for c in cases}.values()),
        engine_lines=list(dict.fromkeys(map(diagnosis.engine_line, cases))),
        machines=list(dict.fromkeys([report.hardware, *(case.hardware for case in cases)])),
        words=diagnosis,
        terms=terms,
        reach=reach,
        searched=_searched,
        leading=_leading(cases),
        state_of=state_of,
        anchor=anchor,
        signs=_SIGNS,
        style=Markup((_PAGE / "page.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_whole(path, page)
    return report


def _leading(cases: list[CaseResult]) -> list[CaseResult]:
    """Return one case for each of the first few causes."""
    firsts: dict[str, CaseResult] = {}
    for case in (case for case in cases if case.verdict != "pass" and not case.known_fault and case.cause):
        firsts.setdefault(diagnosis.cause_text(case), case)
    return list(firsts.values())[:_LEADING]


def _searched(case: CaseResult) -> str:
    """Return what a search finds in a case that is folded."""
    words = (
        word for finding in case.findings for word in (finding.code, diagnosis.sentence(finding)) if not finding.reason
    )
    return " ".join([case.first_fault or "", *words]).lower()[:_MOST_SEARCHED]


def _within(folder: Path, name: str | None) -> Path | None:
    """Return the path if it lies within the folder.

    A run folder may come from anywhere, so the paths in it must not lead out.
    """
    path = (folder / name).resolve() if name else None
    return path if path and path.is_relative_to(folder.resolve()) and path.is_file() else None


def _pack(case: CaseResult, report: Report, folder: Path, log_limit: int) -> str:
    log, bisected = _within(folder, case.log), _within(folder, case.bisect)
    content, compared = log.read_bytes() if log else b"", overview.compared_engines(case, report)
    data = case.model_dump(mode="json", exclude={"case", "workload", "hardware", "findings"}) | {
        "cause": diagnosis.cause_and_whose(case),
        "known_bug": diagnosis.known_bug(case),
        "check_rows": terms.checks_of(case),
        "engine_names": compared and [compared.first, compared.second],
        "next_step": diagnosis.next_step(case),
        "symptoms": diagnosis.symptoms(case),
        "notes": diagnosis.remarks(case),
        "findings": [
            [finding.severity, finding.code, diagnosis.sentence(finding)]
            for finding in case.findings
            if not finding.reason
        ],
        "terms": terms.terms_of(case),
        "log": content[-log_limit:].decode(errors="replace"),
        "log_cut": len(content) > log_limit and case.log,
        "bisect": bisect_summary.summary(bisection.load(bisected)) if bisected else [],
        "coverage_line": diagnosis.coverage_line(case),
        "covered": reach.covered([case]),
        "not_covered": reach.not_covered([case]),
        "comparison_lines": diagnosis.comparison_lines(case),
        "cost_lines": diagnosis.cost_lines(case),
        "trend": [point.model_dump() for point in report.trends.get(case.id, ())],
    }
    return base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)).decode()


def _matrix(report: Report) -> dict[str, Any]:
    """Return the table of verdicts. Each cell shows the worst of its cases."""
    groups: dict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for case in report.cases:
        groups[case.model, case.format].append(case)
    pending = Counter((name.split("/")[0], name.split("/")[1]) for name in report.pending if "/" in name)
    cells = {}
    for key in (*groups, *pending):
        cases = groups.get(key, [])
        unknown = [case for case in cases if not case.known_fault and case.verdict != "pass"]
        verdict = worst(case.verdict for case in unknown)
        shown = next((c for c in unknown if c.verdict == verdict), None) or max(
            cases, key=lambda c: bool(c.known_fault), default=None
        )
        state = state_of(shown) if shown and (unknown or not pending[key]) else "skipped"
        count = sum(state_of(case) == state for case in cases) or pending[key]
        text = diagnosis.excuse(shown) or shown.verdict if shown and state != "skipped" else "not run"
        if state == "pass" and (level := diagnosis.level_note(cases)):
            text += f" ({level})"
        total = len(cases) + pending[key]
        cells[key] = {"state": state, "text": text, "count": count, "total": total, "case": shown and shown.id}
    stand_ins = {case.model for case in report.cases if case.stand_in_for}
    models, formats = (list(dict.fromkeys(key[at] for key in cells)) for at in (0, 1))
    return {"models": models, "formats": formats, "cells": cells, "stand_ins": stand_ins}


def _nights(report: Report) -> list[dict[str, Any]]:
    runs = defaultdict(list)
    for point in (point for points in report.trends.values() for point in points):
        runs[point.started].append(point)
    return [
        {
            "started": started,
            "versions": ", ".join(sorted({diagnosis.version_of(point.version, point.commit) for point in points})),
            "passed": sum(point.verdict == "pass" for point in points),
            "failed": sum(point.verdict in FAILURES for point in points),
            "total": len(points),
        }
        for started, points in sorted(runs.items())[-_NIGHTS:]
    ]
