"""Wall time and peak memory, beside the usual way and the bare engine."""

import json
import sys
from pathlib import Path

from benchmarks.measuring import PARITY, ROUNDS, Cost, hardware, measure, spread, table
from benchmarks.states import EIGHT_PROMPTS
from llm_parity.checkpoints.find import find
from llm_parity.engines.vllm import settings
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.prepare import prepare
from llm_parity.system import cache
from llm_parity.system import hardware as machine
from suites.variants import SMOL

FORMATS = ("safetensors", "bin", "bnb-nf4", "lora")
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
_BARE, _ONE = "Bare engine, one case", "llm-parity, one case, warm"
_USUAL, _FOUR = "The usual way, four formats", "llm-parity, four formats, cold"


def _baseline(folder: Path, prompts: Path, kind: str, way: str) -> Cost:
    """With the very settings, files and token ids that llm-parity gives the engine."""
    prepared = prepare(plan(SMOL, Options(format=kind, prompts=prompts, scenario="plain"))[0], print)
    arguments = settings.arguments(prepared.deployment)
    case = {
        "arguments": {name: value for name, value in arguments.items() if name != "worker_extension_cls"},
        "environment": settings.environment(False, 1, bool(machine.gpus())),
        "prompts": [request.token_ids for request in prepared.workload.requests],
        "adapter": prepared.files.engine_adapters[0].source if prepared.files.engine_adapters else None,
        "max_tokens": prepared.case.max_tokens,
    }
    (folder / f"{kind}.json").write_text(json.dumps(case))
    return measure([sys.executable, "-m", "benchmarks.baseline", folder / f"{kind}.json", way], **_OFFLINE)


def _ours(folder: Path, prompts: Path, formats: tuple[str, ...], store: Path) -> Cost:
    options = ["--format", ",".join(formats), "--prompts", prompts, "--scenario", "plain", "--require", "all"]
    return measure([*PARITY, "check", SMOL, *options, "--out", folder / "run"], PARITY_CACHE=str(store), **_OFFLINE)


def _round(folder: Path, prompts: Path) -> dict[str, Cost]:
    """The two of a pair run one after the other, since the machine's speed drifts."""
    with cache.scratch() as store:
        four = _ours(folder, prompts, FORMATS, store)
        usual = [_baseline(folder, prompts, kind, "usual") for kind in FORMATS]
        return {
            _USUAL: Cost(sum(cost.seconds for cost in usual), max(cost.gigabytes for cost in usual), 0),
            _FOUR: four,
            _BARE: _baseline(folder, prompts, FORMATS[0], "bare"),
            _ONE: _ours(folder, prompts, FORMATS[:1], store),
        }


def run() -> dict[str, str]:
    with cache.scratch() as folder:
        few, many = folder / "few.jsonl", folder / "many.jsonl"
        few.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in EIGHT_PROMPTS))
        many.write_text(
            "".join(json.dumps({"prompt": f"{n} {text}"}) + "\n" for n in range(10) for text in EIGHT_PROMPTS)
        )
        find(SMOL)  # Downloads it.
        rounds = [_round(folder, few) for _ in range(ROUNDS)]
        tenfold = _ours(folder, many, FORMATS[:1], cache.area("tmp").parent)
    costs = {name: [one[name] for one in rounds] for name in rounds[0]}
    rows = [
        [name, spread([cost.seconds for cost in own], 0), f"{max(cost.gigabytes for cost in own):.1f}"]
        for name, own in costs.items()
    ]
    rows.append(["llm-parity, one case, ten times the prompts", f"{tenfold.seconds:.0f}", f"{tenfold.gigabytes:.1f}"])
    return {"cost": table(["", "Seconds", "Peak GB"], rows, hardware()), "cost-figures": _figures(rounds, tenfold)}


def _figures(rounds: list[dict[str, Cost]], tenfold: Cost) -> str:
    faster = [one[_USUAL].seconds / one[_FOUR].seconds for one in rounds]
    overhead = [one[_ONE].seconds / one[_BARE].seconds for one in rounds]
    longer, larger = tenfold.seconds / rounds[-1][_ONE].seconds, tenfold.gigabytes / rounds[-1][_ONE].gigabytes
    helped = min(measure([*PARITY, "--help"], interval=0.01).seconds for _ in range(5))
    rows = [
        ["Four formats, cold: times faster than the usual way", spread(faster, 2)],
        ["One case: times the bare engine's time", spread(overhead, 2)],
        ["Ten times the prompts: times the time", f"{longer:.2f}"],
        ["Ten times the prompts: times the memory", f"{larger:.2f}"],
        ["`parity --help`", f"{helped:.2f} s"],
    ]
    return table(["", "Measured"], rows)
