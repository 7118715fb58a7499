"""Merges an adapter, its embeddings and its tokenizer into a full checkpoint, a tensor at a time."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import CONFIG, Checkpoint
from llm_parity.checkpoints.inspection.agreement import rope_as_before
from llm_parity.checkpoints.schemes.parts import FLOATS
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.checks.limits import LEAST_SHARE
from llm_parity.reference.models.merged import MergedWeights
from llm_parity.reference.models.whole import WholeReference
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.repair.model import copy_settings

_TOKENIZER = re.compile(r"token|vocab|merges|chat_template")


def write_merged(base: ReferenceSpec, adapter: Checkpoint, folder: Path) -> list[str]:
    model, changes = base.model, []
    dtype = next((i.dtype for i in model.tensors.values() if len(i.shape) == 2 and i.dtype in FLOATS), "bfloat16")
    copy_settings(model, folder)
    if base.layout and (kept := _kept_by_rounding(base, adapter, getattr(torch, dtype))) < LEAST_SHARE:
        changes.append(f"Wrote it in float32, since {dtype} would keep {kept:.0%} of the update. Serve it in float32.")
        dtype = "float32"
    if base.layout is None:
        WholeReference(base, adapter, same_dtype=False).merged().to(getattr(torch, dtype)).save_pretrained(folder)
    else:
        changes += _write_weights(base, adapter, folder, getattr(torch, dtype))
    if adapter.has_tokenizer:
        for name in filter(_TOKENIZER.search, model.small_files):
            (folder / name).unlink()
        for name in filter(_TOKENIZER.search, adapter.small_files):
            shutil.copyfile(adapter.folder / name, folder / name)
        changes.append("Took the adapter's tokenizer.")
    generation = adapter.json("generation_config.json") or model.json("generation_config.json")
    stops = sorted(ReferenceTokenizer(model, adapter, base.trust_remote_code).stop_tokens)
    if stops and generation.get("eos_token_id") not in (stops, stops[0] if len(stops) == 1 else stops):
        generation = {**generation, "eos_token_id": stops, "_from_model_config": False}
        changes.append(f"Set eos_token_id to {stops} in generation_config.json, so that engines stop there.")
    write_json(folder / "generation_config.json", generation)
    return changes


def _kept_by_rounding(base: ReferenceSpec, adapter: Checkpoint, dtype: torch.dtype) -> float:
    """Return the share of the update that the merged weights hold once they are rounded to `dtype`."""
    merged, kept, intended = MergedWeights(base, adapter), 0.0, 0.0
    adapted = {key.module for key in adapter_keys.keys_of(adapter) if key.kind == "B"}
    for name in (name for name in base.model.expected if name.removesuffix(".weight") in adapted):
        before, after = base.weights.get(name), merged.get(name)
        if before is not None and after is not None and before.shape == after.shape:
            update = after.float() - before.float()
            kept += float(((after.to(dtype).float() - before.float()) * update).sum())
            intended += float(update.square().sum())
    return kept / intended if intended else 1.0


def _write_weights(base: ReferenceSpec, adapter: Checkpoint, folder: Path, dtype: torch.dtype) -> list[str]:
    model, merged = base.model, MergedWeights(base, adapter)
    embedding, head = adapter_keys.vocabulary_tensors(model)

    def value(name: str) -> torch.Tensor:
        tensor = merged.get(name)
        assert tensor is not None
        return tensor.to(dtype)

    untie = head not in model.expected and not value(head).equal(value(embedding))

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, value(name)) for name in [*model.expected, *([head] if untie else [])])

    write_tensors(folder, tensors())
    size = adapter_keys.vocabulary_size(adapter, model)
    config = {key: item for key, item in model.config.items() if key != "quantization_config"}
    if dtype == torch.float32:
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
    untied = {"tie_word_embeddings": False} if untie else {}
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"vocab_size": size} | untied
    write_json(
        folder / CONFIG,
        config | untied | rope_as_before(config) | ({} if "text_config" in config else {"vocab_size": size}),
    )
    changes = ["Gave the head its own weights, since it is no longer the embedding."] * untie
    return changes + [f"Enlarged the vocabulary to {size:,} tokens."] * (size > model.vocab_size)
