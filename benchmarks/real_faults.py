"""Faults of vLLM that we did not invent: which are caught, which are located, and how the peers' rules do."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.judging import OURS, RULES, Judged, count, judge_by_all, names_block
from benchmarks.measuring import hardware, table
from benchmarks.peers import PEERS
from benchmarks.real.listing import FAULTS, RealFault, switched_off, switched_on
from llm_parity.checks.limits import Limits
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.session import Session
from llm_parity.records.finding import UNJUDGED

_SUSPECTS = ("config-misread", "adapter-scale")
_CONFIRMED = Path(__file__).with_name("real") / "confirmed.json"


@dataclass(frozen=True)
class Trial(Judged):
    fault: RealFault
    control: Judged | None
    """The same case without the fault. A live fault has none."""

    def is_caught(self, rule: str = OURS) -> bool:
        """A rule that also fails the control would have failed whether or not it saw the fault."""
        return self.flagged[rule] and not (self.control and self.control.flagged[rule])

    @property
    def is_located(self) -> bool:
        return self.is_caught() and names_block(self.result.first_fault, self.fault.module)

    @property
    def named_keys(self) -> list[str]:
        """The first key in each finding that names a setting."""
        texts = (finding.message for finding in self.result.errors if finding.code in _SUSPECTS)
        return [re.findall(r"`(\w+)(?<!_attention)`", text)[0] for text in texts]

    @property
    def names_its_key(self) -> bool:
        return any(key in self.fault.keys for key in self.named_keys)

    @property
    def names_a_wrong_key(self) -> bool:
        return any(key not in self.fault.keys for key in self.named_keys)


def _trial(session: Session, fault: RealFault, among_all: str | None = None) -> Trial:
    """Run the default case, or one of those that `--scenario all` gives."""

    def judged(options: dict[str, Any]) -> Judged:
        cases = plan(fault.model(), Options(**options, scenario="all" if among_all else None))
        case = next(case for case in cases if among_all in (None, case.scenario))
        return judge_by_all(session, case, Scope())

    control, faulty = judged(switched_off(fault)) if fault.remade else None, judged(switched_on(fault))
    result = faulty.result
    if control and control.result.verdict != "pass":
        print(f"{fault.name}: the control is {control.result.verdict}: {control.result.errors[0].message}")
    print(fault.name, result.id, result.verdict, result.first_fault, result.cause and result.cause.message, flush=True)
    return Trial(result, faulty.flagged, fault, control)


def run() -> dict[str, str]:
    with Session() as session:
        session.limits = Limits()
        trials = [_trial(session, fault) for fault in FAULTS]
        # The engine's other live faults fail some scenarios anyway, so only the one that its report calls for counts.
        missed = [trial.fault for trial in trials if not trial.is_caught()]
        again = [_trial(session, fault, fault.hint.get("scenario", "plain")) for fault in missed]
    with_all = {trial.fault.name for trial in (*trials, *again) if trial.is_caught()}
    reported = [trial for trial in trials if trial.fault.report]
    return {
        "real": _comparison(trials, reported),
        "real-figures": _figures(trials, reported, with_all),
        "real-list": _listing(trials, with_all),
    }


def _caught(trials: list[Trial], rule: str) -> int:
    return sum(trial.is_caught(rule) for trial in trials)


def _comparison(trials: list[Trial], reported: list[Trial]) -> str:
    own = [trial for trial in trials if not trial.fault.report]
    controls = [trial.control for trial in trials if trial.control]
    header = ["Rule", "Reported by others: caught", "Flagged at all", "False alarms, with the fault off", "Found by us"]
    rows = [
        [
            rule,
            f"{_caught(reported, rule)} of {len(reported)}",
            f"{count(reported, rule)} of {len(reported)}",
            f"{count(controls, rule)} of {len(controls)}",
            f"{_caught(own, rule)} of {len(own)}",
        ]
        for rule in RULES
    ]
    return table(header, rows, f"On vLLM {trials[0].result.engine.version}. {hardware()}")


def _figures(trials: list[Trial], reported: list[Trial], with_all: set[str]) -> str:
    caught = _caught(reported, OURS)
    in_module = [trial for trial in reported if trial.is_caught() and trial.fault.module]
    located = sum(trial.is_located for trial in in_module)
    own = sum(not (trial.fault.report or trial.fault.similar_report) for trial in trials)
    by_all = sum(trial.fault.name in with_all for trial in reported)
    of_a_field = [trial for trial in reported if trial.is_caught() and trial.fault.keys]
    named, wrong = sum(trial.names_its_key for trial in of_a_field), sum(trial.names_a_wrong_key for trial in trials)
    rows = [
        ["Caught with no hint", f"{caught} of {len(reported)}"],
        ["Caught with `--scenario all`", f"{by_all} of {len(reported)}"],
        ["Of those caught that misread a field: it is named", f"{named} of {len(of_a_field)}"],
        ["A wrong field is named", wrong],
        ["Of those caught in a module: named first", f"{located} of {len(in_module)}"],
        ["Live faults with no public report, confirmed", own],
    ]
    unjudged = [_link(trial.fault.report or "") for trial in reported if trial.result.verdict in UNJUDGED]
    note = f"This machine could not run {', '.join(unjudged)}, which counts as missed." if unjudged else ""
    return table(["", "Measured"], rows, note)


def _link(report: str) -> str:
    return f"[#{report.rpartition('/')[2]}]({report})"


def _listing(trials: list[Trial], with_all: set[str]) -> str:
    confirmed = json.loads(_CONFIRMED.read_text())

    def row(trial: Trial) -> list[object]:
        fault, named = trial.fault, trial.result.first_fault
        report = _link(fault.report) if fault.report else "ours"
        report += f"; like {_link(fault.similar_report)}" if fault.similar_report else ""
        outcome = "caught" if trial.is_caught() else "with `--scenario all`" if fault.name in with_all else "**missed**"
        if trial.result.verdict in UNJUDGED:
            outcome = "not run"
        elif trial.is_located:
            outcome = "located"
        elif trial.is_caught() and (named or fault.module):
            outcome += f"; named `{named}`" if named else "; named no module"
        outcome += "".join(f"; names `{key}`" for key in trial.named_keys)
        peers = sum(map(trial.is_caught, PEERS))
        where, how = f"`{fault.module}`" if fault.module else "none", fault.confirmed or confirmed[fault.name]
        return [fault.summary, report, "re-made" if fault.remade else "live", where, outcome, peers, how]

    header = ["Fault", "Report", "In 0.32.0", "Module at fault", OURS, "Peers that catch it", "Without the harness"]
    return table(header, map(row, trials))
