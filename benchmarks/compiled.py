"""The layers of a compiled vLLM, read through its KV cache: faults that are planted in the graph, and healthy runs."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import hardware, table
from llm_parity.checks.limits import Limits
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from suites.architectures.seeded import seeded
from suites.variants import SMOL
from tests.planted import DIALS, fault

_LAYERS_ONLY = Scope(text=False, weights=False, path=False)
"""Without the eager run that would follow a failure."""
_EVERY_STEP = [(0, "mlp"), (0, "self_attn"), (1, "mlp"), (4, "self_attn"), (7, "mlp"), (11, "mlp"), (12, "self_attn")]
_EVERY_STEP += [(16, "mlp"), (19, "self_attn"), (23, "mlp"), (26, "self_attn"), (28, "mlp"), (29, "mlp")]
_EVERY_STEP += [(29, "self_attn")]
_DECODE_ALONE = [(0, "mlp"), (8, "self_attn"), (14, "mlp"), (21, "self_attn"), (25, "mlp"), (29, "mlp")]
ARCHITECTURES = ("qwen3", "gemma3_text", "gpt2", "phi3", "mixtral", "qwen3_moe", "deepseek_v3", "lfm2", "granite")
_SCENARIOS = ("standard", "plain", "prefix-cache", "sampled", "pressure", "multi-turn")


def _case(model: str | Path, **options: Any) -> Case:
    return plan(model, Options(engine_arg={"enforce_eager": False}, max_tokens=16, **options))[0]


def planted(file: Path) -> Iterator[tuple[Case, str, str]]:
    """Yield each case with its layer and kind, once its fault is in the file."""
    case = _case(SMOL, scenario="plain", engine_env=DIALS | {"PLANTED_FILE": str(file)})
    for kind, places in (("In every step", _EVERY_STEP), ("In decode steps alone", _DECODE_ALONE)):
        for layer, block in places:
            phase = {} if places is _EVERY_STEP else {"phase": "decode"}
            file.write_text(json.dumps([fault("dial", module=f"model.layers.{layer}.{block}", by=1.03, **phase)]))
            yield case, f"model.layers.{layer}", kind


def healthy() -> Iterator[Case]:
    for model in (SMOL, *map(seeded, ARCHITECTURES)):
        yield from (_case(model, scenario=scenario) for scenario in _SCENARIOS)


def _run(session: Session, case: Case) -> CaseResult:
    result = run_case(session, case, _LAYERS_ONLY).result
    scores = [result.metrics.get(name) for name in ("block_score", "gain_score", "row_score")]
    print(result.id, result.verdict, result.first_fault, scores, result.seconds, result.cause, flush=True)
    return result


def run() -> dict[str, str]:
    with Session() as session, tempfile.TemporaryDirectory() as scratch:
        session.limits = Limits()
        faults = [(kind, _run(session, case).first_fault == layer) for case, layer, kind in planted(Path(scratch, "f"))]
        results = [_run(session, case) for case in healthy()]
    located = sum(is_located for _, is_located in faults)
    alarms = sum(result.verdict != "pass" or result.coverage.level != "layers" for result in results)
    rows: list[list[object]] = [
        [f"A block of SmolLM2 3% too large. {kind}", len(own), f"{sum(own)} in the right layer"]
        for kind in dict(faults)
        if (own := [is_located for other, is_located in faults if other == kind])
    ]
    rows.append(["Both", len(faults), f"{located} in the right layer"])
    rows.append([f"Healthy, on {len(ARCHITECTURES) + 1} architectures", len(results), f"{alarms} alarms"])
    peaks = [max(result.metrics.get(name, 0) for result in results) for name in ("block_score", "gain_score")]
    note = f"The highest healthy step was {peaks[0]:.2f} and the highest gain {peaks[1]:.2f}. {hardware()}"
    return {"compiled": table(["", "Runs", "Result"], rows, note)}
