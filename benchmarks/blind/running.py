"""Runs each bug and its control. `python -m benchmarks.blind.running FILE [NAME ...]` stores the results."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from benchmarks.blind.bug import BlindBug
from benchmarks.blind.listing import BUGS
from benchmarks.judging import judge_by_all
from llm_parity.checks.limits import Limits
from llm_parity.errors import InputError, SetupError
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.session import Session


class Outcome(BaseModel, frozen=True):
    verdict: str
    first_fault: str | None = None
    first_line: str = ""
    errors: list[str] = []
    flagged_by: list[str] = []


class Trial(BaseModel, frozen=True):
    with_bug: Outcome
    control: Outcome | None
    """None where the bug has none, or where no rule flagged the bug."""


TRIALS = TypeAdapter(dict[str, Trial])


def _outcome(session: Session, model: str | Path, options: dict[str, Any]) -> Outcome:
    try:
        # A user's adapter or serve command may give several cases. The first that fails speaks for them.
        every = [judge_by_all(session, case, Scope()) for case in plan(model, Options(**options))]
    except (InputError, SetupError) as error:
        return Outcome(verdict="refused", first_line=str(error))
    result = next((judged.result for judged in every if judged.result.verdict != "pass"), every[0].result)
    return Outcome(
        verdict=result.verdict,
        first_fault=result.first_fault,
        first_line=result.cause.message if result.cause else "",
        errors=[f"{error.code}: {error.message}" for error in result.errors],
        flagged_by=[rule for rule in every[0].flagged if any(judged.flagged[rule] for judged in every)],
    )


def trials(bugs: Sequence[BlindBug]) -> Iterator[tuple[str, Trial]]:
    with Session() as session:
        session.limits = Limits()
        for bug in bugs:
            with_bug, control = _outcome(session, bug.model(), bug.options()), None
            if bug.control and with_bug.flagged_by:
                control = _outcome(session, (bug.control_model or bug.model)(), bug.control())
            print(bug.name, with_bug.verdict, control and control.verdict, with_bug.first_line, flush=True)
            yield bug.name, Trial(with_bug=with_bug, control=control)


def main(path: Path, names: list[str]) -> None:
    stored = TRIALS.validate_json(path.read_bytes()) if path.exists() else {}
    for name, trial in trials([bug for bug in BUGS if not names or bug.name in names]):
        stored[name] = trial
        path.write_bytes(TRIALS.dump_json(stored, indent=1) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
