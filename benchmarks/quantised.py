"""Healthy runs of each quantised format on the real engine: false alarms, margins, and what the format costs."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.measuring import hardware, table
from benchmarks.states import EIGHT_PROMPTS
from llm_parity.checkpoints.formats.quantised import IN_4_BITS, KINDS
from llm_parity.checks.limits import Limits
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.session import Session
from llm_parity.records.report import CaseResult
from llm_parity.system.hardware import has_gpu_or_avx512
from llm_parity.workloads.default_prompts import PASSAGE, TOKENIZER_PROBES
from suites.variants import SMOL

_PYTHIA = "EleutherAI/pythia-70m"
_SETUPS: dict[str, dict[str, Any]] = {
    **{f"`{kind}`": {"format": kind} for kind in KINDS},
    "FP8 in flight": {"engine_arg": {"quantization": "fp8_per_channel"}},
    "FP8 KV cache": {"engine_arg": {"kv_cache_dtype": "fp8"}},
}
_NEED_AVX512 = {*(f"`{kind}`" for kind in IN_4_BITS), "FP8 KV cache"}
_LEAST_RUNS, _RUNS_OF_SMOL = 60, 3
"""In all, and in each setup. Pythia is quicker, and has the rest."""
_SCORES = {"block_score": "block", "gain_score": "gain", "weight_score": "weight", "logprob_score": "logprob"}


def _workloads(draw: random.Random, count: int) -> Iterator[dict[str, Any]]:
    yield {"prompts": EIGHT_PROMPTS[:4], "max_tokens": 8, "require": "all"}
    texts = [*EIGHT_PROMPTS, *TOKENIZER_PROBES, "a", "0 0 0 0 0 0 0 0", PASSAGE[:600]]
    for _ in range(count - 1):
        yield {"prompts": draw.sample(texts, draw.choice((1, 2, 3))), "max_tokens": draw.choice((1, 2, 4, 8))}


def _cost(result: CaseResult) -> str:
    cost = result.evidence.quantisation
    return f"{cost.kl:.2g}" if cost else ""


def run() -> dict[str, str]:
    results: dict[str, list[CaseResult]] = defaultdict(list)
    draw = random.Random(1)
    setups = {name: setup for name, setup in _SETUPS.items() if name not in _NEED_AVX512 or has_gpu_or_avx512()}
    runs_of_pythia = math.ceil(_LEAST_RUNS / len(setups)) - _RUNS_OF_SMOL
    with Session() as session:
        session.limits = Limits()
        for model, dtype, count in ((SMOL, "bfloat16", _RUNS_OF_SMOL), (_PYTHIA, "float16", runs_of_pythia)):
            for name, setup in setups.items():
                for workload in _workloads(draw, count):
                    (case,) = plan(model, Options(dtype=dtype, scenario="plain", **setup, **workload))
                    result = run_case(session, case, Scope(explain="require" in workload)).result
                    scores = [result.metrics.get(score) for score in _SCORES]
                    errors = [found.message for found in result.errors[:3]]
                    print(result.id, name, result.verdict, result.seconds, scores, errors, flush=True)
                    results[name].append(result)

    def row(name: str, own: list[CaseResult]) -> list[object]:
        passed = sum(result.verdict == "pass" and result.coverage.level == "blocks" for result in own)
        peaks = (max(result.metrics.get(score, 0) for result in own) for score in _SCORES)
        return [name, f"{passed} of {len(own)}", *(f"{peak:.2f}" for peak in peaks), _cost(own[0])]

    limits = [f"Peak `{score}` (limit {getattr(Limits(), limit):g})" for score, limit in _SCORES.items()]
    note = f"On vLLM {results['`fp8`'][0].engine.version}. {hardware()}"
    if left_out := [name for name in _SETUPS if name not in setups]:
        note += f" Not run, for want of AVX-512: {', '.join(left_out)}."
    header = ["Format", "Pass at level `blocks`", *limits, "SmolLM2's cost, as KL"]
    return {"quantised": table(header, (row(name, own) for name, own in results.items()), note)}
