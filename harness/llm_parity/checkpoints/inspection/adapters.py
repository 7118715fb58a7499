"""An adapter, against the base that it will be served on."""

import contextlib
import re
from collections.abc import Iterator
from typing import Literal

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.adapter_keys import AdapterKey
from llm_parity.checkpoints.adapter_settings import unhonoured, why_unmergeable
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import abridged, file_finding
from llm_parity.checkpoints.inspection.saving import ungathered
from llm_parity.checkpoints.inspection.tensors import inspect_finiteness
from llm_parity.checkpoints.weights import FileWeights, is_transposed
from llm_parity.records.finding import Finding, listing

_MERGE = "Merged into a full checkpoint, it serves anywhere."
_DEFAULT_MAX_RANK = 16
Extra = Literal["equal", "changed", "larger", "unchecked"]


def inspect_adapter(adapter: Checkpoint, base: Checkpoint | None) -> Iterator[Finding]:
    if adapter.config["peft_type"] != "LORA":
        yield file_finding("adapter-not-lora", f"This is {adapter.config['peft_type']}, and engines serve LoRA only.")
        return
    if cause := ungathered(adapter):
        yield cause
        return
    findings = _of_whole_lora(adapter, base)
    yield from (finding.but(mend=()) for finding in findings) if why_unmergeable(adapter) else findings


def _of_whole_lora(adapter: Checkpoint, base: Checkpoint | None) -> Iterator[Finding]:
    keys = adapter_keys.keys_of(adapter)
    yield from _features(adapter)
    yield from _pairs(adapter, keys)
    yield from _without_effect(adapter, base, keys)
    if adapter.has_data:
        yield from inspect_finiteness(adapter)
    if base is not None:
        yield from _placement(adapter, base, keys)
        yield from _extras(adapter, base, keys)


def _features(adapter: Checkpoint) -> Iterator[Finding]:
    for name in unhonoured(adapter):
        text = f"The adapter has {name}={adapter.config[name]}, which engines may refuse or ignore."
        yield file_finding("adapter-feature", f"{text} {why_unmergeable(adapter) or _MERGE}", name)
    if (rank := adapter_keys.largest_rank(adapter)) > _DEFAULT_MAX_RANK:
        yield file_finding(
            "adapter-rank", f"The rank is {rank}, above vLLM's default limit. Serve it with max_lora_rank."
        )


def _pairs(adapter: Checkpoint, keys: list[AdapterKey]) -> Iterator[Finding]:
    halves = {kind: {key.module: key.key for key in keys if key.kind == kind} for kind in "AB"}
    if lone := sorted(halves["A"].keys() ^ halves["B"].keys()):
        yield file_finding(
            "adapter-pair-incomplete", f"{listing(lone)} lacks lora_A or lora_B. Save it again.", lone[0]
        )


def _without_effect(adapter: Checkpoint, base: Checkpoint | None, keys: list[AdapterKey]) -> Iterator[Finding]:
    if not adapter.has_data:
        yield file_finding("data-not-read", "The adapter's values were not downloaded, so it may still be all zeros.")
        return
    others = [key for key in keys if key.kind not in ("A", "B")]
    if any(base is None or key.is_lora or compare_extra(adapter, base, key) != "equal" for key in others):
        return
    halves = {kind: {key.module: key.key for key in keys if key.kind == kind} for kind in "AB"}
    modules = [module for module in halves["A"] if module in halves["B"]]
    trained = [module for module in modules if all(adapter.read(halves[kind][module]).any() for kind in "AB")]
    if not trained:
        yield file_finding(
            "adapter-zero",
            "In every module lora_A or lora_B is all zeros, so the adapter has no effect. It was saved before "
            "training, or from a wrapped or sharded model. Save the trained one again.",
        )
    elif len(silenced := [module for module in trained if _alpha_of(adapter, module) == 0]) >= len(trained) / 2:
        yield file_finding(
            "adapter-zero",
            f"lora_alpha or alpha_pattern in adapter_config.json is 0 for {len(silenced)} of {len(trained)} trained "
            "modules, so 0% of their update is served. Set the value that training used.",
            "lora_alpha",
        )


def _alpha_of(adapter: Checkpoint, module: str) -> object:
    """Return the module's alpha, as PEFT matches `alpha_pattern`."""
    patterns = adapter.config.get("alpha_pattern")
    for pattern, alpha in patterns.items() if isinstance(patterns, dict) else ():
        with contextlib.suppress(re.error):
            if re.fullmatch(rf"(.*\.)?({pattern})", module.removeprefix(adapter_keys.PREFIX)):
                return alpha
    return adapter.config.get("lora_alpha")


def _placement(adapter: Checkpoint, base: Checkpoint, keys: list[AdapterKey]) -> Iterator[Finding]:
    if not base.expected:
        yield file_finding(
            "layout-unknown", "The base's modules are not known, so the adapter's keys were not matched."
        )
        return
    modules = adapter_keys.modules_of(base)
    if lost := [key for key in keys if not adapter_keys.is_matched(key, modules)]:
        meant = adapter_keys.fixed(lost[0], base)
        effect = "the adapter has no effect" if len(lost) == len(keys) else "part of the adapter has no effect"
        way_out = f"It should be {meant}." if meant else "Is this the right base?"
        skipping = "PEFT and engines skip them in silence"
        if meant and "language_model" in meant and lost[0].key.startswith(f"{adapter_keys.PREFIX}model.layers."):
            skipping = "It was trained on the language model alone. An engine loads the whole model and skips them"
        finding = file_finding(
            "adapter-key-unmatched",
            f"{len(lost)} of {len(keys)} keys, such as {lost[0].key}, match no module of the base. {skipping}, so "
            f"{effect}. {way_out}",
            lost[0].key,
        )
        yield finding if meant else finding.but(mend=())
    misfits = []
    for key in keys:
        tensor = adapter_keys.base_tensor(key, base)
        wanted, shape = base.expected.get(tensor, ()), adapter.tensors[key.key].shape
        if key.kind in "AB" and len(wanted) == 2 and key.tensor not in adapter_keys.vocabulary_tensors(base):
            rows, columns = wanted[::-1] if is_transposed(base, tensor) else wanted
            if (shape[1:] != (columns,)) if key.kind == "A" else (shape[:1] != (rows,)):
                text = f"{key.key} has shape {list(shape)}, and the base's layer is {rows} × {columns}."
                misfits.append(
                    file_finding("adapter-shape", f"{text} Name the base it was trained on with --base.", key.key)
                )
    yield from abridged(misfits)


def compare_extra(adapter: Checkpoint, base: Checkpoint, key: AdapterKey) -> Extra:
    """Return how a key that is not LoRA stands to the base's tensor."""
    layout, name = base.layout, adapter_keys.base_tensor(key, base)
    embedding, head = (layout.embedding_tensor, layout.head_tensor) if layout else adapter_keys.vocabulary_tensors(base)
    name = embedding if name == head and head not in base.tensors else name
    if key.kind == "tokens":
        return "larger" if max(adapter_keys.trained_tokens(adapter), default=0) >= base.vocab_size else "changed"
    if name not in base.tensors:
        return "changed" if base.tensors else "unchecked"
    if name in (embedding, head) and adapter.tensors[key.key].shape > base.tensors[name].shape:
        return "larger"
    if not (adapter.has_data and base.has_data):
        return "unchecked"
    saved, original = adapter.read(key.key), FileWeights(base).get(name)
    assert original is not None
    # Training may have loaded the base in another dtype, which is no change.
    return "equal" if saved.equal(original.to(saved.dtype)) else "changed"


def _extras(adapter: Checkpoint, base: Checkpoint, keys: list[AdapterKey]) -> Iterator[Finding]:
    states = {key.key: compare_extra(adapter, base, key) for key in keys if not key.is_lora}
    size = adapter_keys.vocabulary_size(adapter, base)
    unsafe = "Deleting such keys is safe only where they equal the base"
    added = (
        f"Training added tokens, which enlarge the vocabulary from {base.vocab_size:,} to {size:,}, and an engine "
        "keeps the base's. They are in"
    )
    texts = {
        "equal": (
            "adapter-extra-equal",
            f"They equal the base's, and some engines refuse the adapter for them. {unsafe}, as these do.",
        ),
        "changed": (
            "adapter-extra-changed",
            "They differ from the base's, and an engine that refuses or skips them does not serve what was trained. "
            f"{unsafe}, so do not delete these. {_MERGE}",
        ),
        "larger": (
            "adapter-vocabulary-larger",
            f"{unsafe}, so do not delete these. {_MERGE}",
        ),
        "unchecked": (
            "adapter-extra-unchecked",
            f"{unsafe}. To compare them, download the base and name its folder with --base.",
        ),
    }
    if unsaved := _unsaved_rows(adapter, base, keys, size):
        yield file_finding(
            "adapter-tokens-unsaved",
            f"The vocabulary grew from {base.vocab_size:,} to {size:,} tokens, but the new rows of {unsaved} were "
            "never saved. They are lost, and `parity repair` cannot fix that. Save again from the trained model with "
            "save_embedding_layers=True, or train again with modules_to_save or trainable_token_indices.",
            unsaved,
        )
    for state, (code, text) in texts.items():
        if names := [key for key, found_state in states.items() if found_state == state]:
            lead = added if state == "larger" else "The adapter has tensors that are not LoRA"
            yield file_finding(code, f"{lead}: {listing(names)}. {text}", names[0])


def _unsaved_rows(adapter: Checkpoint, base: Checkpoint, keys: list[AdapterKey], size: int) -> str | None:
    if size <= max(base.vocab_size, base.token_count) or not base.layout:
        return None
    embedding, head = adapter_keys.vocabulary_tensors(base)
    by_token = set(range(base.vocab_size, size)) <= adapter_keys.trained_tokens(adapter)
    saved = {
        key.tensor
        for key in keys
        if (key.kind == "full" and adapter.tensors[key.key].shape[:1] == (size,)) or (key.kind == "tokens" and by_token)
    }
    needed = [embedding] if base.layout.is_tied else [embedding, head]
    return next((name for name in needed if name not in saved), None)
