"""SGLang and llama.cpp on each seeded text architecture that they have: healthy, and with one block 2% too large."""

import json
import random
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.architectures import KNOWN, PROMPTS, with_columns
from benchmarks.measuring import hardware, table
from llm_parity.checkpoints.layout import is_within
from llm_parity.engines.sglang import environments
from llm_parity.pipeline.case import load_engine, prepare_case, run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records import known_faults
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from llm_parity.workloads.default_prompts import PASSAGE
from suites.architectures.converting import converted, seeded_in_ascii, with_scaled_block
from suites.architectures.obstacles import NOT_CHECKED
from suites.architectures.seeded import seeded
from suites.architectures.shared import is_multimodal, on_sglang, shared_architectures
from suites.variants import SMOL
from tests.planted import fault, in_sglang

_TOO_LARGE = 1.02
_DRAWN_RUNS = 4


@dataclass
class Sweep:
    session: Session
    folder: Path
    cells: dict[str, str] = field(default_factory=dict)
    healthy: list[CaseResult] = field(default_factory=list)
    named: list[bool] = field(default_factory=list)

    def options(self, name: str) -> dict[str, Any] | None:
        """Return None for an architecture that the engine does not have."""
        raise NotImplementedError

    def with_fault(self, options: dict[str, Any], module: str) -> CaseResult:
        raise NotImplementedError

    def case(self, options: dict[str, Any], **more: Any) -> Case:
        given = {"max_tokens": 8, "timeout": 120} | options | more
        model, name = given.pop("model"), given.pop("name")
        return plan(model, Options(**given), name)[0]

    def run(self, options: dict[str, Any], **more: Any) -> CaseResult:
        result = run_case(self.session, self.case(options, **more)).result
        cause = result.cause.message[:300] if result.cause else ""
        print(result.id, result.verdict, result.coverage.level, result.first_fault, result.seconds, cause, flush=True)
        return result

    def add(self, name: str) -> None:
        if (options := self.options(name)) is None:
            return
        result = self.run(options)
        known = any(one.concerns(result) and one.shows_in(result) for one in known_faults.load(KNOWN))
        if result.verdict != "pass":
            is_unexplained = result.verdict in ("diverged", "gibberish") and not known
            self.cells[name] = result.verdict + (", **unexplained**" if is_unexplained else "")
            return
        self.cells[name] = f"pass, {result.coverage.level}"
        self.healthy += [result, *(self.run(options, **drawn) for drawn in _drawn(name))]
        if result.coverage.level == "blocks":
            self._plant(name, options)

    def _plant(self, name: str, options: dict[str, Any]) -> None:
        prepared = prepare_case(self.session, self.case(options, scenario="plain", prompts=PROMPTS))
        layout, taps = prepared.files.sources.original.layout, load_engine(self.session, prepared).taps
        assert layout is not None and taps is not None
        block = random.Random(name).choice(layout.main_blocks)
        faulty = self.with_fault(
            options | {"scenario": "plain", "prompts": PROMPTS}, taps.pair_modules().modules[block]
        )
        self.named.append(faulty.verdict == "diverged" and is_within(faulty.first_fault or "", block))
        self.cells[name] += "" if self.named[-1] else f", **missed** `{block}`"

    def totals(self) -> list[object]:
        alarms = sum(result.verdict != "pass" for result in self.healthy)
        at_blocks = sum(cell.startswith("pass, blocks") for cell in self.cells.values())
        passing, named = sum(cell.startswith("pass") for cell in self.cells.values()), sum(self.named)
        return [
            len(self.cells),
            passing,
            at_blocks,
            f"{named} of {len(self.named)}",
            len(self.healthy),
            alarms,
        ]


def _drawn(name: str) -> Iterator[dict[str, Any]]:
    draw = random.Random(name)
    for _ in range(_DRAWN_RUNS):
        starts = draw.sample(range(len(PASSAGE) - 120), draw.randint(1, 5))
        prompts = [PASSAGE[start : start + draw.randint(4, 120)] for start in starts]
        yield {"scenario": "plain", "prompts": prompts, "max_tokens": draw.randint(1, 24)}


class OnSglang(Sweep):
    def options(self, name: str) -> dict[str, Any] | None:
        if name not in on_sglang(environments.python_for(Case(model="", engine="sglang"), print)):
            return None
        (self.folder / "faults.json").write_text("")
        variables = in_sglang(self.folder / "faults.json")
        return {"model": seeded(name), "name": name, "engine": "sglang", "engine_env": variables}

    def with_fault(self, options: dict[str, Any], module: str) -> CaseResult:
        (self.folder / "faults.json").write_text(json.dumps([fault("output_scale", module=module, by=_TOO_LARGE)]))
        return self.run(options)


class OnLlamaCpp(Sweep):
    def options(self, name: str) -> dict[str, Any] | None:
        try:
            file = converted(original := seeded_in_ascii(name))
        except subprocess.CalledProcessError as error:
            if b"is not supported" not in error.stderr:
                print(name, error.stderr.decode().splitlines()[-1], flush=True)
                self.cells[name] = "not converted"
            return None
        return {"model": file, "name": name, "reference": original, "engine": "llama.cpp"}

    def with_fault(self, options: dict[str, Any], module: str) -> CaseResult:
        scaled = with_scaled_block(options["model"], module, _TOO_LARGE, self.folder)
        return self.run(options, engine_arg={"model": str(scaled)})


def run() -> dict[str, str]:
    names = [name for name in shared_architectures() if not is_multimodal(name) and name not in NOT_CHECKED]
    sweeps: dict[str, Sweep] = {}
    with Session() as session, tempfile.TemporaryDirectory() as folder:
        sweeps = {"SGLang": OnSglang(session, Path(folder)), "llama.cpp": OnLlamaCpp(session, Path(folder))}
        for sweep, engine in zip(sweeps.values(), ("sglang", "llama.cpp"), strict=True):
            sweep.healthy.append(sweep.run({"model": SMOL, "name": None, "engine": engine}))
            for name in names:
                sweep.add(name)
    header = ["", "Tried", "Pass", "At level `blocks`", "Faults named first", "Healthy runs", "Alarms"]
    return {
        "other-engines": table(header, [[title, *sweep.totals()] for title, sweep in sweeps.items()], hardware()),
        "architectures": with_columns({title: sweep.cells for title, sweep in sweeps.items()}),
    }
