"""Progress and results in a terminal. Nothing printed here is read as markup."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llm_parity.records.finding import FAILURES, Finding, by_importance
from llm_parity.records.report import CaseResult, Report
from llm_parity.report import diagnosis, reach, terms
from llm_parity.report.headline import headline
from llm_parity.report.history import Row
from llm_parity.report.next_step import repair_for
from llm_parity.report.plain_text import one_line, printable
from llm_parity.system import secrets
from llm_parity.system.progress import Milestone

_STYLES = {"pass": "green", "unsupported": "yellow", "inconclusive": "yellow", "warning": "yellow", "info": "dim"}
_SIGNS = {"pass": "✓", "unsupported": "?", "inconclusive": "?"}


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def show(text: str, style: str | None = None, stderr: bool = False) -> None:
    _console(stderr).print(printable(secrets.scrub(text)), style=style, soft_wrap=True)


def show_table(header: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row))
    _console().print(table)


class Progress:
    """A line for each step, on standard error, and a spinner where that is a terminal."""

    def __init__(self) -> None:
        self._console, self._started = _console(stderr=True), time.monotonic()
        self._status = self._console.status("")

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._status.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._status.stop()

    def say(self, text: str, briefly: bool = False) -> None:
        line = one_line(secrets.scrub(text))
        self._status.update(Text(line))
        if isinstance(text, Milestone) or not (briefly or self._console.is_terminal):
            self._console.print(f"{time.monotonic() - self._started:5.0f} s  {line}", soft_wrap=True)

    def say_briefly(self, text: str) -> None:
        """Show only notices and milestones: a search's small steps would fill a log."""
        self.say(text, briefly=True)

    def result(self, case: CaseResult) -> None:
        self._console.print(f"{'':9}{diagnosis.label(case)}", style=_STYLES.get(case.verdict, "red"))

    def named_result(self, case: CaseResult) -> None:
        self.say(Milestone(f"[{diagnosis.label(case)}] {case.id}"))


def show_trends(runs: list[list[Row]]) -> None:
    cases: dict[tuple[str, str], dict[int, Row]] = {}
    for at, run in enumerate(runs):
        for row in run:
            cases.setdefault((row.hardware, row.case), {})[at] = row
    for hardware in dict.fromkeys(hardware for hardware, _ in cases):
        show(f"{one_line(hardware)}: {len(runs)} runs, oldest first. ✓ passed, ✗ failed, ? no judgement, · did not run")
        for (_, name), rows in (item for item in cases.items() if item[0][0] == hardware):
            signs = "".join(_SIGNS.get(rows[at].verdict, "✗") if at in rows else "·" for at in range(len(runs)))
            first, last = rows[min(rows)], rows[max(rows)]
            ratio = (
                f"  KL ÷ floor {first.kl_ratio:.3g} → {last.kl_ratio:.3g}" if first.kl_ratio and last.kl_ratio else ""
            )
            level = f" (level: {last.level})" if last.verdict == "pass" and last.level != "blocks" else ""
            version = diagnosis.version_of(last.engine_version, last.engine_commit)
            print(one_line(f"{signs}  {name}  {last.verdict}{level} on {version}{ratio}"))


def show_findings(findings: list[Finding]) -> None:
    """Print findings. The first is the one to act on, and the command follows it."""
    command = repair_for(findings)
    for at, finding in enumerate(by_importance(findings)):
        show(f"{finding.severity} {finding.code}: {diagnosis.sentence(finding)}", _STYLES.get(finding.severity, "red"))
        if command and at == 0:
            show(f"Next: {one_line(command)}")


def _urgency(case: CaseResult) -> tuple[bool, ...]:
    return case.verdict == "pass", bool(case.known_fault), case.verdict not in FAILURES, not case.next_step


def _show_diagnoses(report: Report, folder: Path | None) -> None:
    """Print the diagnoses. New failures come first. What several cases share is said once."""
    said: set[str] = set()
    for case in sorted(report.cases, key=_urgency):
        if case.verdict == "pass":
            lead, new = diagnosis.warned_pass(case), [line for line in diagnosis.notes(case) if line not in said]
            said.update(new)
            if lead and new:
                show(lead)
                new = [line for line in new if line.partition(": ")[2] not in lead]
            if new:
                show("\n  ".join([f"{one_line(case.id)}: {diagnosis.label(case)}", *new]) + "\n")
        elif (cause := diagnosis.cause_text(case)) in said:
            show(f"{one_line(case.id)}: {diagnosis.label(case)}, for the same cause: {cause[:60]}…\n")
        else:
            said.add(cause)
            has_log = case.log and folder and case.verdict not in ("diverged", "gibberish")
            log = f"\n  engine log: {folder}/{case.log}" if has_log else ""
            show(f"{diagnosis.diagnosis(case)}{log}\n")


def show_report(report: Report, folder: Path | None) -> None:
    def row(case: CaseResult) -> list[str | Text]:
        scores = (terms.with_limit(case, name) or "–" for name in ("kl_ratio", "block_score"))
        ran = f"{len(case.checks) - len(diagnosis.checks_not_run(case))} of {len(case.checks)}"
        verdict = Text(diagnosis.label(case), _STYLES.get(case.verdict, "red"))
        return [case.id, verdict, ran, *diagnosis.figures(case), *scores, f"{case.seconds:.0f}"]

    _show_diagnoses(report, folder)
    unfinished: list[list[str | Text]] = [[name, "not run"] for name in report.pending]
    header = ("case", "verdict", "checks run", "positions", "KL", "tokens agree", "KL ÷ floor", "worst block", "s")
    show_table(header, [*map(row, report.cases), *unfinished])
    show(f"{terms.TABLE_LEGEND}\n" if any(case.metrics for case in report.cases) else "", "dim")
    for change in (change for change in report.changes if change.kind != "unchanged" and report.baseline):
        show(one_line(f"{change.kind}: {change.case} {change.detail}"))
    for line in (
        *reach.lines(report.cases),
        *diagnosis.left_out(report),
        *diagnosis.stand_ins(report),
        *dict.fromkeys(f"Engine: {diagnosis.engine_line(c)}" for c in report.cases),
    ):
        show(line)
    where = f" Report: {folder / 'report.html'}" if folder else ""
    show(f"{headline(report)[1]} ({diagnosis.tally(report)}).{where}", "bold")
