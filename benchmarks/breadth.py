"""As `accuracy`, over many architectures and the quantised formats."""

from benchmarks import breadth_states
from benchmarks.judging import by_rule, margins, misses, named_first, run_states
from benchmarks.measuring import hardware, table


def run() -> dict[str, str]:
    planted = breadth_states.faults()
    runs = run_states([*planted, *breadth_states.healthy()])
    faults, sound = runs[: len(planted)], runs[len(planted) :]
    groups = {"Faults caught, held-out half": faults[1::2], "Other half": faults[::2], "False alarms": sound}
    kinds = len({run.state.planted[0]["kind"] for run in faults})
    note = (
        f"{len(faults)} faults of {kinds} kinds. The healthy runs cover {len(breadth_states.ARCHITECTURES)} "
        f"architectures and {len(breadth_states.formats())} quantised formats. On vLLM "
        f"{sound[0].result.engine.version}. {hardware()}"
    )
    return {
        "breadth": by_rule(groups, note),
        "breadth-figures": table(["", "Measured"], [named_first(faults[1::2])], misses(faults)),
        "breadth-margins": margins([run.result for run in sound]),
    }
