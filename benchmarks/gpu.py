"""transformers as the engine, and the reference, both on a GPU: each dtype and attention kernel, healthy and faulty."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.judging import margins, names_block
from benchmarks.large_models import WIDTH_OF_7B, write_random_weights
from benchmarks.measuring import hardware, table
from benchmarks.states import drawn_workload
from llm_parity.checks.limits import Limits
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records.case import DTYPES
from llm_parity.records.report import CaseResult
from llm_parity.system import cache
from llm_parity.system.hardware import gpus
from suites.architectures.seeded import seeded
from suites.variants import SMOL
from tests.planted import ENVIRONMENT

_SDPA_KERNELS = ("math", "efficient", "flash", "cudnn")
_ONLY_16_BITS = ("flash", "cudnn")
_FORMATS = ("lora", "bnb-nf4", "bnb-int8", "bnb-inflight")
_IN_EVERY_DTYPE = ("gemma2", "gpt2", "mixtral", "deepseek_v3", "qwen3_next")
_IN_BFLOAT16 = ("bloom", "falcon", "gemma3_text", "gpt_neox", "gpt_oss", "granite", "jamba", "lfm2", "llama4_text")
_IN_BFLOAT16 += ("mamba2", "mistral", "olmo2", "phi3", "qwen3", "qwen3_moe")
_SHORT = {"scenario": "plain", "max_tokens": 4}
_DRAWN_RUNS = 2
_TOO_LARGE = 1.02


@dataclass(frozen=True)
class Trial:
    row: str
    model: str | Path
    options: dict[str, Any]
    sdpa: str = "any"
    faulty: str | None = None
    """The module whose output is too large."""


@dataclass
class Row:
    healthy: list[CaseResult] = field(default_factory=list)
    named: list[bool] = field(default_factory=list)

    def cells(self) -> list[object]:
        alarms = sum(result.verdict != "pass" for result in self.healthy)
        named = f"{sum(self.named)} of {len(self.named)}" if self.named else ""
        return [len(self.healthy), alarms, named]


def _with_kernel(row: str, dtype: str, implementation: str, sdpa: str = "any") -> Iterator[Trial]:
    draw = random.Random(row + dtype)
    arguments = {"attn_implementation": implementation, "patch": "planted_attention:follow_file"}
    options = {"dtype": dtype, "engine_arg": arguments}
    yield Trial(row, SMOL, options | {"max_tokens": 8}, sdpa)
    for _ in range(_DRAWN_RUNS):
        yield Trial(row, SMOL, options | {"scenario": "plain"} | drawn_workload(draw), sdpa)
    block = f"model.layers.{draw.randrange(30)}.{draw.choice(('self_attn', 'mlp'))}"
    yield Trial(row, SMOL, options | _SHORT, sdpa, block)


def trials(folder: Path) -> Iterator[Trial]:
    for dtype in DTYPES:
        yield from _with_kernel("Eager attention", dtype, "eager")
        for kernel in _SDPA_KERNELS:
            if dtype != "float32" or kernel not in _ONLY_16_BITS:
                yield from _with_kernel(f"SDPA, `{kernel}` kernel", dtype, "sdpa", kernel)
    for dtype in DTYPES:
        flex = {"dtype": dtype, "engine_arg": {"attn_implementation": "flex_attention"}}
        yield Trial("FlexAttention", SMOL, flex | _SHORT)
    for name in _FORMATS:
        for dtype in ("bfloat16", "float16"):
            yield Trial("LoRA and bitsandbytes", SMOL, _SHORT | {"format": name, "dtype": dtype})
    write_random_weights(folder, WIDTH_OF_7B, layers=4)
    for dtype in DTYPES:
        yield Trial("Four layers of Llama-2-7B's width", folder, {"dtype": dtype})
    for name in (*_IN_EVERY_DTYPE, *_IN_BFLOAT16):
        for dtype in DTYPES if name in _IN_EVERY_DTYPE else ("bfloat16",):
            yield Trial("Seeded architectures", seeded(name), {"dtype": dtype, "max_tokens": 8})


def run_trial(session: Session, trial: Trial, faults_file: Path) -> CaseResult:
    scales = {trial.faulty: _TOO_LARGE} if trial.faulty else {}
    faults_file.write_text(json.dumps({"sdpa": trial.sdpa, "scales": scales}))
    variables = ENVIRONMENT | {"PLANTED_FILE": str(faults_file)}
    chosen = trial.options | {"engine_arg": trial.options.get("engine_arg", {}) | {"use_kernels": False}}
    options = Options(engine="transformers", engine_env=variables, reference_device="cuda:0", **chosen)
    result = run_case(session, plan(trial.model, options)[0]).result
    cause = result.cause.message[:300] if result.cause else ""
    print(trial.row, result.id, trial.faulty, result.verdict, result.seconds, cause, flush=True)
    return result


def run() -> dict[str, str]:
    if not gpus():
        print("The part `gpu` is not run: this machine has no GPU. Its tables stay as they are.")
        return {}
    with Session() as session, cache.scratch() as folder, cache.scratch() as wide:
        session.limits = Limits()
        results = [(trial, run_trial(session, trial, folder / "faults.json")) for trial in trials(wide)]
    versions = f"On transformers {results[0][1].engine.version} and torch {torch.__version__}."
    return tables(results, f"{versions} {hardware()}")


def tables(results: list[tuple[Trial, CaseResult]], note: str) -> dict[str, str]:
    rows: dict[str, Row] = {}
    for trial, result in results:
        row = rows.setdefault(trial.row, Row())
        if trial.faulty:
            row.named.append(result.verdict == "diverged" and names_block(result.first_fault, trial.faulty))
        else:
            row.healthy.append(result)
    header = ["", "Healthy runs", "Alarms", "Faults named first"]
    return {
        "gpu": table(header, [[title, *row.cells()] for title, row in rows.items()], note),
        "gpu-margins": margins([result for row in rows.values() for result in row.healthy]),
    }
