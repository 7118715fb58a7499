"""The blind list: its first run, which cannot be repeated and so is stored, beside a run of today's code."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.blind.bug import BlindBug
from benchmarks.blind.listing import BUGS
from benchmarks.blind.running import TRIALS, Trial, trials
from benchmarks.judging import OURS, RULES, names_block
from benchmarks.measuring import hardware, table

_FIRST_RUN = Path(__file__).with_name("blind") / "first_run.json"


@dataclass(frozen=True)
class Scored:
    bug: BlindBug
    trial: Trial

    def is_caught(self, rule: str = OURS) -> bool:
        """A rule that also fails the control would have failed whether or not it saw the bug."""
        if rule not in self.trial.with_bug.flagged_by or self.fails_control(rule):
            return False
        # Without a control, only its words show that the failure is this bug's.
        return self.bug.control is not None or (rule == OURS and any(map(self._names_it, self.trial.with_bug.errors)))

    def fails_control(self, rule: str = OURS) -> bool:
        return self.trial.control is not None and rule in self.trial.control.flagged_by

    def _names_it(self, text: str) -> bool:
        return re.search(self.bug.cause, text, re.IGNORECASE) is not None

    def is_located(self) -> bool:
        return self.is_caught() and names_block(self.trial.with_bug.first_fault, self.bug.module)

    def names_cause(self) -> bool:
        return self.is_caught() and self._names_it(self.trial.with_bug.first_line)

    @property
    def in_words(self) -> str:
        if not self.is_caught():
            why = {"refused": ": input refused"}.get(self.trial.with_bug.verdict, "")
            return "**missed**" + (": the control fails too" if self.fails_control() else why)
        return ("located" if self.is_located() else "caught") + (", cause named" if self.names_cause() else "")


def run() -> dict[str, str]:
    today = dict(trials(BUGS))
    first = TRIALS.validate_json(_FIRST_RUN.read_bytes())
    blind, now = ([Scored(bug, results[bug.name]) for bug in BUGS] for results in (first, today))
    return {"blind": _figures(blind, now), "blind-rules": _by_rule(blind), "blind-list": _listing(blind, now)}


def _share(scored: list[Scored], counts: Callable[[Scored], bool]) -> str:
    return f"{sum(map(counts, scored))} of {len(scored)}"


def _figures(blind: list[Scored], now: list[Scored]) -> str:
    def column(scored: list[Scored]) -> dict[str, str]:
        caught = [item for item in scored if item.is_caught()]
        areas = dict.fromkeys(bug.area for bug in BUGS)
        return {
            "**Caught**": _share(scored, Scored.is_caught),
            **{f"… {area}": _share([s for s in scored if s.bug.area == area], Scored.is_caught) for area in areas},
            "… in unmodified releases": _share([item for item in scored if item.bug.release], Scored.is_caught),
            "**Located**, of those caught in a module": _share([s for s in caught if s.bug.module], Scored.is_located),
            "**Cause named**, of those caught": _share(caught, Scored.names_cause),
        }

    first, second = column(blind), column(now)
    return table(["", "Blind", "After our fixes"], ([name, first[name], second[name]] for name in first), hardware())


def _by_rule(blind: list[Scored]) -> str:
    controlled = [item for item in blind if item.trial.control]

    def row(rule: str) -> list[str]:
        caught = _share(blind, lambda item: item.is_caught(rule))
        flagged = _share(blind, lambda item: rule in item.trial.with_bug.flagged_by)
        return [rule, caught, flagged, _share(controlled, lambda item: item.fails_control(rule))]

    return table(["Rule, in the blind run", "Caught", "Flagged at all", "False alarms on controls"], map(row, RULES))


def _listing(blind: list[Scored], now: list[Scored]) -> str:
    def row(first: Scored, second: Scored) -> list[str]:
        bug = first.bug
        *_, project, _, number = bug.report.split("/")
        later = "" if second.in_words == first.in_words else second.in_words
        return [
            bug.summary,
            f"[{project}#{number}]({bug.report})",
            bug.release or "reintroduced",
            first.in_words,
            later,
        ]

    return table(["Bug", "Report", "Present in", "Blind", "After our fixes, if different"], map(row, blind, now))
