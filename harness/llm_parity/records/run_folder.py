"""A run folder: report.json, report.html, the logs and the results of bisecting."""

import json
import shutil
from pathlib import Path

from llm_parity.errors import InputError, did_you_mean
from llm_parity.records import bisection, migrations
from llm_parity.records.base import parse, require_version
from llm_parity.records.finding import FAILURES, listing
from llm_parity.records.report import SCHEMA, CaseResult, Report
from llm_parity.system.files import read_json, write_whole

REPORT, PAGE, LOGS, BISECTS, SUMMARY, JUNIT = "report.json", "report.html", "logs", "bisect", "summary.md", "junit.xml"
_REPORT_LIMIT_MB = 1024


def load(folder: Path) -> Report:
    path = folder / REPORT
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {REPORT}. Name the folder that --out wrote.")
    data = read_json(path, _REPORT_LIMIT_MB)
    require_version(data.get("schema"), SCHEMA, path)
    return migrations.up_to_date(parse(Report, data, path))


def save(folder: Path, report: Report) -> None:
    write_whole(folder / REPORT, report.model_dump_json(indent=1 if len(report.cases) <= 50 else None))


def require_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        data = json.loads((folder / REPORT).read_bytes())
        ours = data["schema"] == SCHEMA and "llm-parity" in data["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        ours = False
    if not ours:
        raise InputError(f"{folder} exists and is not a run folder, so it is left alone. Give --out a new folder.")


def clear(folder: Path) -> None:
    """Remove what an earlier run wrote. Files that the user put there stay."""
    require_replaceable(folder)
    for name in (PAGE, SUMMARY, JUNIT, bisection.RESULT, bisection.ISSUE, bisection.REPRO):
        (folder / name).unlink(missing_ok=True)
    for name in (LOGS, BISECTS):
        shutil.rmtree(folder / name, ignore_errors=True)


def pick(report: Report, case_id: str | None) -> CaseResult:
    """Return the named case; without a name, the only case or the only failing one."""
    ids = [case.id for case in report.cases]
    if case_id is not None:
        matches = [c for c in report.cases if c.id == case_id] or [c for c in report.cases if case_id in c.id]
    else:
        matches = [case for case in report.cases if case.verdict in FAILURES] or list(report.cases)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"Name one case with --case: {listing((case.id for case in matches), 20)}.")
    if case_id is None:
        raise InputError("The run has no finished case. Run it again.")
    raise InputError(f"The run has no case {case_id!r}.{did_you_mean(case_id, ids)} It has: {listing(ids, 20)}.")
