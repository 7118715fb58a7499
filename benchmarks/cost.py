"""Wall time and peak memory, beside the bare engine and the usual way."""

import json
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.large_models import WIDTH_OF_7B, write_random_weights
from benchmarks.measuring import PARITY, ROUNDS, Cost, hardware, measure, spread, table
from benchmarks.states import EIGHT_PROMPTS
from llm_parity.checkpoints.find import find
from llm_parity.engines.vllm import settings
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.prepare import PreparedCase, prepare
from llm_parity.records.workload import Request
from llm_parity.system import cache
from llm_parity.system import hardware as machine
from suites.variants import SMOL

FORMATS = "safetensors,bin,bnb-nf4,lora"
_OFFLINE = {"HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Job:
    """One `parity check`."""

    model: str | Path
    options: dict[str, Any]

    def ours(self, folder: Path, **environment: str) -> Cost:
        flags = [part for name, value in self.options.items() for part in (f"--{name}", value)]
        command = [*PARITY, "check", self.model, *flags, "--require", "all", "--out", folder / "run"]
        return measure(command, **_OFFLINE, **environment)

    def baseline_cases(self) -> list[dict[str, Any]]:
        return [_for_baseline(prepare(case, print)) for case in plan(self.model, Options(**self.options))]


def _for_baseline(prepared: PreparedCase) -> dict[str, Any]:
    """With the very settings, files and token ids that llm-parity gives the engine."""

    def in_vllm_terms(request: Request) -> dict[str, Any]:
        ending = {"max_tokens": request.max_tokens, "stop": request.task.stop}
        sampling = request.sampling.parameters | ending | {"ignore_eos": not request.task.stop_at_eos}
        return {"token_ids": request.token_ids, "sampling": sampling}

    arguments, adapters = settings.arguments(prepared.deployment), prepared.files.engine_adapters
    batches = groupby(prepared.workload.requests, lambda request: request.schedule.batch)
    return {
        "arguments": {name: value for name, value in arguments.items() if name != "worker_extension_cls"},
        "environment": settings.environment(False, 1, bool(machine.gpus())),
        "batches": [list(map(in_vllm_terms, batch)) for _, batch in batches],
        "adapter": adapters[0].source if adapters else None,
    }


def _baseline(folder: Path, cases: list[dict[str, Any]], way: str) -> Cost:
    (folder / "cases.json").write_text(json.dumps(cases))
    return measure([sys.executable, "-m", "benchmarks.baseline", folder / "cases.json", way], **_OFFLINE)


def _against_bare_engine(folder: Path, name: str, job: Job) -> list[object]:
    """The two of a pair run one after the other, since the machine's speed drifts."""
    cases = job.baseline_cases()
    pairs = [(_baseline(folder, cases, "bare"), job.ours(folder)) for _ in range(ROUNDS)]
    seconds = [f"{median(cost.seconds for cost in side):.0f}" for side in zip(*pairs, strict=True)]
    ratio = spread([ours.seconds / bare.seconds for bare, ours in pairs], 2)
    return [name, *seconds, ratio, f"{max(ours.own_gigabytes for _, ours in pairs):.1f}"]


def _against_usual_way(folder: Path, job: Job) -> float:
    with cache.scratch() as empty:
        ours = job.ours(folder, PARITY_CACHE=str(empty))
    return sum(_baseline(folder, [case], "usual").seconds for case in job.baseline_cases()) / ours.seconds


def _plain(folder: Path, prompts: list[str], formats: str = "safetensors") -> Job:
    path = folder / f"{len(prompts)}.jsonl"
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    return Job(SMOL, {"format": formats, "prompts": path, "scenario": "plain"})


def run() -> dict[str, str]:
    find(SMOL)  # Downloads it.
    with cache.scratch() as folder, cache.scratch() as wide:
        write_random_weights(wide, WIDTH_OF_7B, layers=4)
        one, four = _plain(folder, [*EIGHT_PROMPTS]), _plain(folder, [*EIGHT_PROMPTS], FORMATS)
        jobs = {
            "`plain`, one case": one,
            "`plain`, four formats": four,
            "`standard`": Job(SMOL, {}),
            "`standard`, four layers of Llama-2-7B's width": Job(wide, {}),
        }
        rows = [_against_bare_engine(folder, name, job) for name, job in jobs.items()]
        faster = [_against_usual_way(folder, four) for _ in range(ROUNDS)]
        tenfold = _plain(folder, [f"{number} {text}" for number in range(10) for text in EIGHT_PROMPTS])
        few, many = one.ours(folder), tenfold.ours(folder)
    helped = min(measure([*PARITY, "--help"], interval=0.01).seconds for _ in range(5))
    figures = [
        ["Four formats, empty cache: times faster than the usual way", spread(faster, 2)],
        ["Ten times the prompts: times the time", f"{many.seconds / few.seconds:.2f}"],
        ["Ten times the prompts: times the memory", f"{many.gigabytes / few.gigabytes:.2f}"],
        ["`parity --help`", f"{helped:.2f} s"],
    ]
    header = ["", "Bare engine, seconds", "llm-parity, seconds", "Ratio", "The harness's peak, GB"]
    return {"cost": table(header, rows, hardware()), "cost-figures": table(["", "Measured"], figures)}
