"""Wall time and peak memory, beside the usual way and the bare engine."""

import json
import sys
from pathlib import Path

from benchmarks.measuring import PARITY, Cost, hardware, measure, table, target
from benchmarks.states import EIGHT_PROMPTS
from llm_parity.engines.vllm import settings
from llm_parity.runner.planning.cases import plan
from llm_parity.runner.planning.options import Options
from llm_parity.runner.planning.prepare import prepare
from llm_parity.runner.record.asking import deployment_for
from llm_parity.system import cache
from llm_parity.system import hardware as machine
from suites.variants import SMOL

FORMATS = ("safetensors", "bin", "bnb-nf4", "lora")


def _baseline(folder: Path, prompts: Path, kind: str, way: str) -> Cost:
    """With the very settings, files and token ids that llm-parity gives the engine."""
    ready = prepare(plan(SMOL, Options(format=kind, prompts=prompts, scenario="plain"))[0], print)
    arguments = settings.arguments(deployment_for(ready))
    case = {
        "arguments": {name: value for name, value in arguments.items() if name != "worker_extension_cls"},
        "environment": settings.environment(False, 1, bool(machine.gpus())),
        "prompts": [request.token_ids for request in ready.workload.requests],
        "adapter": ready.files.engine_adapters[0].source if ready.files.engine_adapters else None,
        "max_tokens": ready.case.max_tokens,
    }
    (folder / f"{kind}.json").write_text(json.dumps(case))
    return measure([sys.executable, "-m", "benchmarks.baseline", folder / f"{kind}.json", way])


def run() -> dict[str, str]:
    with cache.scratch() as folder:
        few, many = folder / "few.jsonl", folder / "many.jsonl"
        few.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in EIGHT_PROMPTS))
        many.write_text(
            "".join(json.dumps({"prompt": f"{n} {text}"}) + "\n" for n in range(10) for text in EIGHT_PROMPTS)
        )

        def ours(formats: tuple[str, ...], prompts: Path, store: str) -> Cost:
            options = ["--format", ",".join(formats), "--prompts", prompts, "--scenario", "plain", "--require", "all"]
            return measure(
                [*PARITY, "check", SMOL, *options, "--out", folder / "run"], PARITY_CACHE=str(folder / store)
            )

        one_cold, one = (ours(FORMATS[:1], few, "one") for _ in range(2))
        four_cold, four = (ours(FORMATS, few, "four") for _ in range(2))
        tenfold = ours(FORMATS[:1], many, "one")
        bare = _baseline(folder, few, FORMATS[0], "bare")
        usual = [_baseline(folder, few, kind, "usual") for kind in FORMATS]
    all_usual = Cost(sum(cost.seconds for cost in usual), max(cost.gigabytes for cost in usual), 0)
    helped = min(measure([*PARITY, "--help"], interval=0.01).seconds for _ in range(5))
    costs = {
        "Bare engine, one case": bare,
        "The usual way, one case": usual[0],
        "llm-parity, one case, cold": one_cold,
        "llm-parity, one case, warm": one,
        "llm-parity, one case, ten times the prompts": tenfold,
        "The usual way, four formats": all_usual,
        "llm-parity, four formats, cold": four_cold,
        "llm-parity, four formats, warm": four,
    }
    faster, overhead = all_usual.seconds / four_cold.seconds, one.seconds / bare.seconds
    longer, larger = tenfold.seconds / one.seconds, tenfold.gigabytes / one.gigabytes
    targets = [
        [
            "Four formats, cold, against the usual way",
            "3 times faster",
            f"{faster:.2f}",
            target(faster, 3, at_least=True),
        ],
        ["One case, against the bare engine", "1.5 times its time", f"{overhead:.2f}", target(overhead, 1.5)],
        ["Ten times the prompts: time", "10 times", f"{longer:.2f}", target(longer, 10)],
        ["Ten times the prompts: memory", "1.5 times", f"{larger:.2f}", target(larger, 1.5)],
        ["`parity --help`", "0.3 s", f"{helped:.2f} s", target(helped, 0.3)],
    ]
    rows = [[name, f"{cost.seconds:.0f}", f"{cost.gigabytes:.1f}"] for name, cost in costs.items()]
    return {
        "cost": table(["", "Seconds", "Peak GB"], rows, hardware()),
        "cost-targets": table(["", "Target", "Measured", ""], targets),
    }
