"""Fixes an adapter so that it stays an adapter."""

from pathlib import Path

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.adapter_settings import unhonoured
from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint, in_folder
from llm_parity.checkpoints.inspection.adapters import compare_extra
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.records.finding import listing
from llm_parity.repair.model import copy_settings
from llm_parity.repair.outcome import RefusedError


def _write(adapter: Checkpoint, base: Checkpoint, folder: Path, names: dict[str, str], **config: object) -> Checkpoint:
    copy_settings(adapter, folder)
    write_json(folder / ADAPTER_CONFIG, {**adapter.config, "base_model_name_or_path": base.source, **config})
    tensors = ((new, adapter.read(old)) for old, new in names.items())
    write_tensors(folder, tensors, "adapter_model.safetensors", shard_bytes=float("inf"))
    return in_folder(folder)


def write_with_true_keys(adapter: Checkpoint, base: Checkpoint, folder: Path) -> tuple[Checkpoint, list[str]]:
    """Write the adapter as it was trained, in a form that PEFT loads whole."""
    modules, keys = adapter_keys.modules_of(base), adapter_keys.keys_of(adapter)
    lost = [key for key in keys if base.expected and not adapter_keys.is_matched(key, modules)]
    names = {key.key: key.key for key in keys}
    for key in lost:
        if (meant := adapter_keys.fixed(key, base)) is None or meant in names.values():
            raise RefusedError(f"{key.key} fits no module of {base.source}. Name the right base with --base.")
        names[key.key] = meant
    if not lost:
        return _write(adapter, base, folder, names), []
    pairs = [adapter_keys.parse_key(name) for name in names.values()]
    fixed = _write(
        adapter, base, folder, names, target_modules=_targets([k.module for k in pairs if k.is_lora], modules)
    )
    return fixed, [f"Fixed the prefix of {len(lost)} keys, as from {lost[0].key} to {names[lost[0].key]}."]


def _targets(adapted: list[str], modules: set[str]) -> list[str]:
    """Return `target_modules`.

    The config may name modules with the wrong prefix too. Short names serve where they pick the same ones.
    """
    leaves = {name.rpartition(".")[2] for name in adapted}
    return sorted(
        leaves if {name for name in modules if name.rpartition(".")[2] in leaves} == set(adapted) else set(adapted)
    )


def reason_to_merge(adapter: Checkpoint, base: Checkpoint) -> str | None:
    extras = [key for key in adapter_keys.keys_of(adapter) if not key.is_lora]
    if kept := [key.key for key in extras if compare_extra(adapter, base, key) != "equal"]:
        return f"{listing(kept, 2)} differ from the base, so they cannot be stripped"
    if features := unhonoured(adapter):
        return f"engines do not serve {listing(features)}"
    return "it has tokens that the base lacks" if adapter.token_count > base.token_count else None


def write_stripped(adapter: Checkpoint, base: Checkpoint, folder: Path) -> list[str]:
    keys = adapter_keys.keys_of(adapter)
    _write(adapter, base, folder, {key.key: key.key for key in keys if key.is_lora})
    extras = [key.key for key in keys if not key.is_lora]
    return [f"Stripped {listing(extras)}, which equal the base's."] if extras else []
