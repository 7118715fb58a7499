"""Runs trials on vLLM with nothing of the harness: `python -m benchmarks.real.alone FOLDER`.

Each `*.trial` in the folder gets a `.replies` and a `.log`. vLLM is imported once, and each load is a fork.
"""

import os
import pickle
import sys
import traceback
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

_TOP = 20
_IMPORTED_ONCE = (
    "entrypoints.llm",
    "v1.worker.cpu_worker",
    "v1.engine.core",
    "model_executor.models.llama",
    "model_executor.models.deepseek_v2",
    "model_executor.models.transformers",
)


@dataclass(frozen=True)
class Ask:
    prompt: list[int] | list[dict[str, str]]
    """Token ids, or a chat."""
    adapter: str | None = None
    sampling: dict[str, Any] = field(default_factory=lambda: {"max_tokens": 8, "ignore_eos": True})


@dataclass(frozen=True)
class Trial:
    arguments: dict[str, Any]
    batches: list[list[Ask]]


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    text: str
    logprobs: list[dict[int, float]]


def _replies(trial: Trial) -> list[Reply]:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    engine, outputs = LLM(**trial.arguments), []
    for batch in trial.batches:
        sampling = [SamplingParams(**{"temperature": 0, "logprobs": _TOP} | ask.sampling) for ask in batch]
        if isinstance(batch[0].prompt[0], dict):
            outputs += engine.chat([ask.prompt for ask in batch], sampling)
        else:
            adapters = [LoRARequest("adapter", 1, ask.adapter) if ask.adapter else None for ask in batch]
            prompts = [{"prompt_token_ids": ask.prompt} for ask in batch]
            outputs += engine.generate(prompts, sampling, lora_request=adapters)
    return [_reply(output.prompt_token_ids, output.outputs[0]) for output in outputs]


def _reply(prompt: list[int], output: Any) -> Reply:
    logprobs = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
    return Reply(prompt, list(output.token_ids), output.text, logprobs)


def _run_in_fork(file: Path) -> None:
    if child := os.fork():
        os.waitpid(child, 0)
        return
    with file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        file.with_suffix(".replies").write_bytes(pickle.dumps(_replies(pickle.loads(file.read_bytes()))))
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def main(folder: Path) -> None:
    for name in _IMPORTED_ONCE:
        import_module(f"vllm.{name}")
    # A fork can look at a model's class itself, where vLLM would start another Python for that.
    vars(import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = lambda inspect: inspect()
    for file in sorted(folder.glob("*.trial")):
        _run_in_fork(file)


if __name__ == "__main__":
    from benchmarks.real import alone  # So that the pickles name this module, and not __main__.

    alone.main(Path(sys.argv[1]))
