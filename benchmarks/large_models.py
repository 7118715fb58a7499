"""Checkpoints of Llama 2's shapes: inspecting one of 70B, and checking 7B's layers on the real engine."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measuring import PARITY, hardware, measure, table
from llm_parity.checkpoints.conversions import Conversions
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.layout import Shapes
from llm_parity.checkpoints.writer import copy_small_files, write_json, write_tensors
from llm_parity.system import cache
from suites.variants import SMOL

WIDTH_OF_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "num_key_value_heads": 32}
_EXPERTS = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
_EXPERTS |= {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def _start(folder: Path, sizes: dict[str, Any], layers: int) -> Shapes:
    """With SmolLM2's tokenizer, whose vocabulary is half as large again as Llama 2's."""
    small = find(SMOL)
    config = small.config | sizes | {"num_hidden_layers": layers, "tie_word_embeddings": False}
    copy_small_files(small, folder)
    write_json(folder / "config.json", config)
    with torch.device("meta"):
        return Conversions(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))).saved_shapes({})


def _write_sparse(folder: Path) -> None:
    shapes, weight_map = list(_start(folder, _70B, 80).items()), {}
    for shard in range(15):
        name, header, end = f"model-{shard + 1:05}-of-00015.safetensors", {}, 0
        for key, shape in shapes[shard::15]:
            header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
            weight_map[key] = name
        with (folder / name).open("wb") as file:
            text = json.dumps(header).encode()
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})


def write_random_weights(folder: Path, sizes: dict[str, Any], layers: int) -> None:
    pool = (0.02 * torch.randn(2**28, generator=torch.Generator().manual_seed(0))).bfloat16()

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for at, (name, shape) in enumerate(_start(folder, sizes, layers).items()):
            values = pool[at * 100_003 :][: math.prod(shape)].view(shape)
            yield name, values + 1 if len(shape) == 1 else values

    write_tensors(folder, tensors())


def _peak_and_growth(sizes: dict[str, Any]) -> tuple[float, float]:
    peaks = {}
    for layers in (8, 16):
        with cache.scratch() as folder, cache.scratch() as out:
            write_random_weights(folder, sizes, layers)
            (out / "prompts.txt").write_text("Bread rises in a warm kitchen because\nThe ferry leaves at")
            options = ["--prompts", out / "prompts.txt", "--max-tokens", 4, "--require", "all", "--out", out / "run"]
            peaks[layers] = measure([*PARITY, "check", folder, "--scenario", "plain", *options]).own_gigabytes
    return peaks[8], peaks[16] / peaks[8] - 1


def run() -> dict[str, str]:
    with cache.scratch() as folder:
        _write_sparse(folder)
        # With a cache of its own, since the layout is remembered.
        with cache.scratch() as empty, mock.patch.dict(os.environ, PARITY_CACHE=str(empty)):
            looks = {when: measure([*PARITY, "inspect", folder], interval=0.02) for when in ("first", "again")}
    (dense, growth), (mixture, mixture_growth) = _peak_and_growth(WIDTH_OF_7B), _peak_and_growth(_EXPERTS)
    rows = []
    for when, look in looks.items():
        name, gigabytes = f"`inspect` on 70B's shape, {when}", look.own_gigabytes
        rows.append([f"{name}: time", f"{look.seconds:.2f} s"])
        rows.append([f"{name}: memory", f"{gigabytes * 1000:.0f} MB"])
    rows += [
        ["Reference's peak, 8 of 7B's layers", f"{dense:.2f} GB"],
        ["Its growth with 16 layers", f"{growth:z.1%}"],
        ["Reference's peak, 8 layers of as many weights in experts", f"{mixture:.2f} GB"],
        ["Its growth with 16 layers", f"{mixture_growth:z.1%}"],
    ]
    return {"large-models": table(["", "Measured"], rows, hardware())}
