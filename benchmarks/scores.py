"""Holds a change that should alter no number to that: `python -m benchmarks.scores`, or `--store` before the change.

Scores depend on the CPU's kernels, so they are compared only on the hardware and the engine that gave them.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.machine import this_machine
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from suites.layouts import LAYOUTS, in_layout
from suites.variants import GPT2, SMOL, shallow
from tests.pipeline.test_planted_faults import FAULTS, QUICK
from tests.planted import ENVIRONMENT, fault

STORED = Path(__file__).with_name("scores.json")


def _runs() -> Iterator[tuple[str, Any, list[dict[str, Any]], dict[str, Any]]]:
    families = {"llama": shallow(), "gpt2": shallow(GPT2, (0, 1, 2, 11))}
    families |= {name: in_layout(name) for name in LAYOUTS if name != "granite"}
    blocks = {"gpt2": "transformer.h.2.mlp", "mixtral": "model.layers.2.block_sparse_moe"}
    for name, model in families.items():
        yield name, model, [], {}
        wrong = fault("output_scale", module=blocks.get(name, "model.layers.2.mlp"), by=1.05)
        yield f"{name}, one block 5% too large", model, [wrong], {}
    for name in ("bnb-nf4", "bnb-int8", "bnb-inflight", "lora"):
        yield f"llama as {name}", shallow(), [], {"format": name}
    for name, (wrong, _) in FAULTS.items():
        yield name, SMOL, [wrong], QUICK


def main() -> int:
    scores = {}
    with Session() as session, tempfile.NamedTemporaryFile() as faults_file:
        variables = ENVIRONMENT | {"PLANTED_FILE": faults_file.name}
        for name, model, faults, options in _runs():
            Path(faults_file.name).write_text(json.dumps(faults))
            (case,) = plan(model, Options(max_tokens=8, engine_env=variables, **{"scenario": "plain"} | options))
            result = run_case(session, case).result
            scores[name] = {"verdict": result.verdict, "first_fault": result.first_fault, **result.metrics}
    where = f"vLLM {result.engine.version} on {this_machine().kind}"
    if "--store" in sys.argv:
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in {"on": where, **scores}.items())
        STORED.write_text(f"{{\n{lines}\n}}\n")
        return 0
    stored = json.loads(STORED.read_text())
    if (then := stored.pop("on")) != where:
        sys.exit(f"The stored scores are of {then}. Run with --store before your change.")
    changes = [
        f"{name}: {key} was {value}, and is {scores[name].get(key)}"
        for name, values in stored.items()
        for key, value in values.items()
        if scores[name].get(key) != value
    ]
    print("\n".join(changes) or f"All scores of {len(stored)} runs are as stored.")
    return int(bool(changes))


if __name__ == "__main__":
    sys.exit(main())
