"""A report of 500 cases, and a history of 1,000 such nights."""

import random
import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from benchmarks.measuring import PARITY, hardware, measure, table
from llm_parity.records import run_folder
from llm_parity.report import history
from llm_parity.system import cache
from tests.browser import chromium
from tests.stored import SAMPLES, sample_report

CASES, NIGHTS = 500, 1000


def run() -> dict[str, str]:
    sample, draw = sample_report(), random.Random(0)
    cases = [sample.cases[at % len(sample.cases)] for at in range(CASES)]
    named = [case.but(id=f"model{at // 8}/{at}", model=f"model{at // 8}") for at, case in enumerate(cases)]
    report = sample.but(cases=tuple(named), changes=())
    with cache.scratch() as folder:
        run_folder.save(shutil.copytree(SAMPLES / "run", folder / "run"), report)
        built = measure([*PARITY, "report", folder / "run", "--out", folder / "page.html"]).seconds
        size = (folder / "page.html").stat().st_size / 1e6
        with chromium() as browser:
            page, started = browser.new_page(), time.monotonic()
            page.goto((folder / "page.html").as_uri())
            page.get_by_text(f"{CASES} of {CASES} shown", exact=True).wait_for()
            opened = time.monotonic() - started
        rows = history.rows_of(report)
        for night in range(NIGHTS):
            when = (datetime(2024, 1, 1, tzinfo=UTC) + timedelta(night)).isoformat()
            varied = [
                replace(row, run=f"run{night:04}", started=when, kl_ratio=draw.random(), seconds=draw.random())
                for row in rows
            ]
            history.append(folder / "history", varied)
        answered = measure([*PARITY, "history", folder / "history"]).seconds
        started = time.monotonic()
        history.read(folder / "history")
        loaded = time.monotonic() - started
    results = [
        ["Building the page", f"{built:.1f} s"],
        ["Its size", f"{size:.1f} MB"],
        ["Opening it in Chromium", f"{opened:.2f} s"],
        ["`parity history` over 1,000 nights", f"{answered:.2f} s"],
        ["All of them as a DataFrame", f"{loaded:.2f} s"],
    ]
    return {"reports": table(["", "Measured"], results, hardware())}
