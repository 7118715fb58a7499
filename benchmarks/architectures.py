"""Each architecture of `suites/architectures`: the level that it reaches, and whether planted faults are named."""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.measuring import hardware, table
from llm_parity.checkpoints.layout import Layout, is_within
from llm_parity.pipeline.case import load_engine, prepare_case, run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records import known_faults
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from suites.architectures.obstacles import NOT_CHECKED, WORKAROUNDS
from suites.architectures.seeded import seeded
from suites.architectures.shared import is_multimodal, shared_architectures
from tests.planted import ENVIRONMENT, fault
from tests.planted.site.planted_names import SHARED_EXPERT

KNOWN = Path(__file__).parents[1] / "suites" / "known-faults.toml"
PROMPTS = ["Bread rises in a warm kitchen because", "def median(values):", "The ferry leaves at 7:45 and", "Hi"]
_PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
_OF_VLLM = ("vLLM", "Level", "Faults named", "Remark on vLLM")
_COLUMNS = (*_OF_VLLM[:3], "SGLang", "llama.cpp", _OF_VLLM[3])


def with_columns(columns: dict[str, dict[str, str]]) -> str:
    """Return the docs' table with these cells, by column and model type. The other engines' stay as they are."""
    text = _PAGE.read_text().partition("<!-- architectures -->\n")[2].partition("\n<!-- /")[0]
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in text.splitlines())
    cells = {title: {row[0].strip("`"): row[at] for row in rows} for at, title in enumerate(header)} | columns
    lines = ([f"`{name}`", *(cells.get(title, {}).get(name, "") for title in _COLUMNS)] for name in cells[_COLUMNS[0]])
    return table(["Model type", *_COLUMNS], lines)


@dataclass
class Row:
    name: str
    verdict: str = "not checked"
    level: str = ""
    remark: str = ""
    named: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def cells(self) -> list[str]:
        planted = f"{len(self.named)} of {len(self.named + self.missed)}" if self.named or self.missed else ""
        return [f"`{self.name}`", self.verdict, self.level, planted, self.remark]


def _faults(layout: Layout) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each is planted in the last block of its kind."""
    holders = [mixture.moe_block for mixture in layout.mixtures.values() if mixture.moe_block in layout.blocks]
    kinds = {"experts" if name in holders else layout.blocks[name]: name for name in layout.main_blocks}
    for kind, block in kinds.items():
        yield "one block 2% too large", block, fault("output_scale", by=1.02)
        if kind == "mixer":
            yield "a recurrent state that leaks", block, fault("state_leaks")
    for mixture in list(layout.mixtures.values())[-1:]:
        yield "a wrong router", mixture.moe_block, fault("router_wrong")
        yield "two swapped experts", mixture.moe_block, fault("experts_swapped")
        owners = (name.rsplit(".", 2)[0] for name in layout.parameters.values() if is_within(name, mixture.moe_block))
        if any(re.search(SHARED_EXPERT, name) for name in owners):
            yield "a dropped shared expert", mixture.moe_block, fault("shared_expert_dropped")


class Sweep:
    def __init__(self, session: Session, faults_file: Path) -> None:
        self._session, self._file, self._known = session, faults_file, known_faults.load(KNOWN)
        self.version = ""

    def _case(self, name: str, **options: Any) -> Case:
        variables = ENVIRONMENT | {"PLANTED_FILE": str(self._file)}
        usual = Options(max_tokens=8, engine_env=variables, timeout=300, scenario="plain", **options)
        return plan(seeded(name), usual, name)[0]

    def _run(self, case: Case, *faults: dict[str, Any]) -> CaseResult:
        self._file.write_text(json.dumps(faults))
        result = run_case(self._session, case).result
        self.version = result.engine.version
        return result

    def row(self, name: str) -> Row:
        if name in NOT_CHECKED:
            return Row(name, remark=NOT_CHECKED[name])
        result = self._run(self._case(name))
        known = next((one for one in self._known if one.concerns(result) and one.shows_in(result)), None)
        row = Row(name, result.verdict, remark=known.summary if known else "")
        if name in WORKAROUNDS:
            result = self._run(self._case(name, **WORKAROUNDS[name]))
            row.verdict += f"; {result.verdict} with the workaround"
        if result.verdict != "pass" and (name in WORKAROUNDS or not known):
            row.remark += f" **Unexplained:** {result.errors[0].code}."
        row.level = "" if result.coverage.level == "none" else result.coverage.level
        if row.level in ("layers", "outputs"):
            why = (found for found in result.findings if found.check == "layers" and found.severity == "info")
            row.remark = f"{row.remark} {next((found.message for found in why), '')}".strip()
        if result.verdict == "pass" and row.level == "blocks":
            self._plant(row)
        return row

    def _plant(self, row: Row) -> None:
        """A healthy run with the same prompts comes first."""
        case = self._case(row.name, prompts=PROMPTS, **WORKAROUNDS.get(row.name, {}))
        if self._run(case).verdict != "pass":
            row.remark += " **Unexplained:** it fails on short prompts."
        prepared = prepare_case(self._session, case)
        layout, modules = (
            prepared.files.sources.original.layout,
            load_engine(self._session, prepared).taps.pair_modules().modules,
        )
        assert layout is not None
        for label, block, wrong in _faults(layout):
            wrong |= {"module": modules.get(block, block)}
            if wrong["kind"] == "state_leaks":
                self._run(case, wrong)  # It leaves the state.
            result = self._run(case, wrong)
            is_named = result.verdict in ("diverged", "gibberish") and is_within(result.first_fault or "", block)
            (row.named if is_named else row.missed).append(label)
            if not is_named:
                row.remark += f" **Missed** {label} in `{block}`: {result.verdict}, at `{result.first_fault}`."


def sweep(names: list[str]) -> tuple[list[Row], str]:
    rows = []
    with Session() as session, tempfile.NamedTemporaryFile() as faults_file:
        runs = Sweep(session, Path(faults_file.name))
        for name in names:
            rows.append(runs.row(name))
            print(*rows[-1].cells(), sep=" | ", flush=True)
    return rows, runs.version


def run() -> dict[str, str]:
    rows, version = sweep(shared_architectures())
    totals = []
    for kind, is_wanted in (("Text", False), ("Multimodal", True)):
        own = [row for row in rows if is_multimodal(row.name) == is_wanted]
        at_blocks = [row for row in own if row.level == "blocks"]
        passing = [sum(row.verdict == "pass" for row in at_blocks), sum("; pass" in row.verdict for row in at_blocks)]
        totals.append([kind, len(own), sum(bool(row.level) for row in own), len(at_blocks), *passing])
    named, missed = ([label for row in rows for label in getattr(row, part)] for part in ("named", "missed"))
    planted = [
        [label.capitalize(), named.count(label) + missed.count(label), named.count(label)]
        for label in dict.fromkeys(named + missed)
    ]
    header = ["", "Shared", "Ran", "At level `blocks`", "Of those, pass", "Pass with a workaround"]
    return {
        "architecture-totals": table(header, totals, f"On vLLM {version}. {hardware()}"),
        "architecture-faults": table(["Fault", "Planted", "Named first"], planted),
        "architectures": with_columns(
            {title: {row.name: row.cells()[at] for row in rows} for at, title in enumerate(_OF_VLLM, 1)}
        ),
    }
