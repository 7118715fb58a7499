"""What a repeated `check_live` costs, beside the trainer's own step and the engine's generation on the same tokens."""

import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import llm_parity
from benchmarks.measuring import hardware, table
from llm_parity.engines.vllm import settings
from llm_parity.system.hardware import gpus
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS

_TOKENS, _REPEATS = 16, 5


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def run() -> dict[str, str]:
    os.environ.update(settings.environment(False, 1, bool(gpus())) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    from vllm import SamplingParams

    from docs.examples import train_and_sync as example

    llm, prompts = example.start_engine(), [prompt.prompt or "" for prompt in DEFAULT_PROMPTS[:4]]
    model: Any = AutoModelForCausalLM.from_pretrained(example.NAME, dtype=torch.float32).train()
    greedy = SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True)
    rollouts = [[*one.prompt_token_ids, *one.outputs[0].token_ids] for one in llm.generate(prompts, greedy)]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rollouts)), batch_first=True, padding_value=-100)

    def step() -> None:
        model.zero_grad()
        model(labels.clamp_min(0), attention_mask=labels >= 0, labels=labels).loss.backward()

    def check() -> None:
        report = llm_parity.check_live(model, llm, prompts=prompts, max_tokens=_TOKENS)
        if report.verdict != "pass":
            raise SystemExit(f"check_live gave {report.verdict}: {report.cases[0].errors}")

    works = {"Forward and backward": step, "Generation": lambda: llm.generate(prompts, greedy), "`check_live`": check}
    _, *rounds = ([_seconds(work) for work in works.values()] for _ in range(1 + _REPEATS))
    llm.llm_engine.engine_core.shutdown()
    ratios = [(checking - generating) / training for training, generating, checking in rounds]
    rows = [
        [name, f"{median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}"]
        for name, values in zip(
            [*works, "Overhead, in training steps"], [*zip(*rounds, strict=True), ratios], strict=True
        )
    ]
    return {"live": table(["Seconds", f"Median of {_REPEATS}", "Range"], rows, hardware())}
