"""Shows with vLLM and transformers alone that each re-made fault acts, and that vLLM is right without it.

`python -m benchmarks.real.confirm [NAME...]` updates confirmed.json.
"""

import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    StopStringCriteria,
)

from benchmarks.real.alone import Reply, Trial
from benchmarks.real.fault import ENVIRONMENT, RealFault, switched_off, switched_on
from benchmarks.real.remade import REMADE
from benchmarks.real.trials import REPLY_TOKENS, STOP_STRINGS, Setting, setting_for

CONFIRMED = Path(__file__).with_name("confirmed.json")
_VARIABLES = ENVIRONMENT | {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}


def run_on_vllm(trials: dict[str, Trial]) -> dict[str, list[Reply]]:
    """In another process, since importing vLLM patches transformers. A trial that fails is printed and left out."""
    with tempfile.TemporaryDirectory() as name:
        folder, replies = Path(name), {}
        for key, trial in trials.items():
            (folder / f"{key}.trial").write_bytes(pickle.dumps(trial))
        subprocess.run([sys.executable, "-m", "benchmarks.real.alone", name], env=os.environ | _VARIABLES, check=True)
        for key in trials:
            if (file := folder / f"{key}.replies").exists():
                replies[key] = pickle.loads(file.read_bytes())
            else:
                print(f"{key} failed:\n{(folder / f'{key}.log').read_text()[-1500:]}")
        return replies


def _truth(setting: Setting, adapter: str | None = None) -> Any:
    has_tower = hasattr(AutoConfig.from_pretrained(setting.original), "text_config")
    kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    model = kind.from_pretrained(setting.original, dtype=torch.float32, attn_implementation="eager")
    for name, values in model.named_parameters():
        if setting.rounded and name.endswith("_proj.weight"):
            values.data.copy_(setting.rounded(values.data))
    return PeftModel.from_pretrained(model, adapter) if adapter else model


def logprob_error(setting: Setting, replies: list[Reply]) -> str:
    """Over the likeliest tokens of each step, against float32 transformers on the engine's own tokens."""
    asks, errors = [ask for batch in setting.batches for ask in batch], []
    truths = {adapter: _truth(setting, adapter) for adapter in {ask.adapter for ask in asks}}
    for ask, reply in zip(asks, replies, strict=True):
        with torch.no_grad():
            logits = truths[ask.adapter](torch.tensor([reply.prompt + reply.tokens[:-1]]), use_cache=False).logits
        for right, step in zip(logits[0, len(reply.prompt) - 1 :].log_softmax(-1), reply.logprobs, strict=True):
            errors += [value - right[token].item() for token, value in step.items()]
    return f"{math.sqrt(sum(error**2 for error in errors) / len(errors)):.2g}"


def _leading_bos(setting: Setting, replies: list[Reply]) -> str:
    tokenizer = AutoTokenizer.from_pretrained(setting.model)
    right = tokenizer.apply_chat_template(setting.batches[0][0].prompt, add_generation_prompt=True)["input_ids"]
    return f"{replies[0].prompt.count(tokenizer.bos_token_id)} for {right.count(tokenizer.bos_token_id)}"


def _reply_length(setting: Setting, replies: list[Reply]) -> str:
    prompt = torch.tensor([replies[0].prompt])
    right = _truth(setting).generate(prompt, do_sample=False, max_new_tokens=REPLY_TOKENS)
    return f"{len(replies[0].tokens)} for {right.shape[1] - prompt.shape[1]}"


def _overruns(setting: Setting, replies: list[Reply]) -> str:
    """Replies that go on where transformers' own rule would have stopped them."""
    stops = StopStringCriteria(AutoTokenizer.from_pretrained(setting.model), STOP_STRINGS)
    late = [
        any(stops(torch.tensor([reply.tokens[:end]]), None) for end in range(1, len(reply.tokens))) for reply in replies
    ]
    return f"{sum(late)} of {len(late)}"


def _unlikely_draws(setting: Setting, replies: list[Reply]) -> str:
    """At temperature 0.01, a token that is 0.5 below the best has no chance."""
    cold = replies[0]
    with torch.no_grad():
        logits = _truth(setting)(torch.tensor([cold.prompt + cold.tokens[:-1]])).logits[0, len(cold.prompt) - 1 :]
    gaps = logits.amax(1) - logits[range(len(cold.tokens)), cold.tokens]
    return f"{(gaps > 0.5).sum()} of {len(gaps)}"


_OF_TEXT: dict[str, tuple[str, Callable[[Setting, list[Reply]], str]]] = {
    "chat-bos-twice": ("BOS tokens", _leading_bos),
    "sampling-settings-misaligned": ("unlikely tokens at temperature 0.01", _unlikely_draws),
    "eos-list-ignored": ("tokens in the reply", _reply_length),
    "stop-only-at-token-end": ("replies past a stop string", _overruns),
}


def _phrase(fault: RealFault, setting: Setting, on: list[Reply], off: list[Reply]) -> str:
    what, measure = _OF_TEXT.get(fault.name, ("log-probability rms", logprob_error))
    dtype = " in float32" if setting.arguments["dtype"] == "float32" else ""
    return f"{what}{dtype}: {measure(setting, on)} with the fault, {measure(setting, off)} without"


def main(names: list[str]) -> None:
    if unknown := set(names) - {fault.name for fault in REMADE}:
        raise SystemExit(f"No re-made fault is named {', '.join(sorted(unknown))}.")
    faults = [fault for fault in REMADE if fault.name in names or not names]
    settings, trials = {fault.name: setting_for(fault) for fault in faults}, {}
    for fault in faults:
        trials[f"{fault.name}-on"] = settings[fault.name].trial(switched_on(fault))
        trials[f"{fault.name}-off"] = settings[fault.name].trial(switched_off(fault))
    replies = run_on_vllm(trials)
    confirmed = json.loads(CONFIRMED.read_text()) if CONFIRMED.exists() else {}
    for fault in faults:
        if (on := replies.get(f"{fault.name}-on")) and (off := replies.get(f"{fault.name}-off")):
            confirmed[fault.name] = _phrase(fault, settings[fault.name], on, off)
            print(f"{fault.name}: {confirmed[fault.name]}", flush=True)
            CONFIRMED.write_text(json.dumps(confirmed, indent=2, sort_keys=True) + "\n")
    if len(replies) < len(trials):
        raise SystemExit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
