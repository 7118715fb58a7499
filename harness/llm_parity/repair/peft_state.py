"""Splits a PEFT model's whole state into its base and its adapter, which can then be merged like any other."""

from pathlib import Path

from llm_parity.checkpoints import adapter_keys, wrapped
from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint, in_folder
from llm_parity.checkpoints.tensor_files import read_tensor
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.records.finding import listing
from llm_parity.repair.outcome import RefusedError


def split_state(state: Checkpoint, alpha: float | None, folder: Path) -> tuple[Checkpoint, Checkpoint, str]:
    """Return the base, the adapter, and what was taken for its scale."""
    meant, tensors = wrapped.as_meant(state), wrapped.adapter_tensors(state)
    if meant is None:
        raise RefusedError("It has an adapter's tensors, and not all of the base's. Save the adapter by itself.")
    if len(names := {match[3] for match in tensors.values()}) > 1:
        raise RefusedError(f"It has several adapters ({listing(sorted(names))}), and nothing says which is meant.")
    (base, prefix), rank = meant, wrapped.rank_of(state)
    modules = {key: match[1].removeprefix(prefix) for key, match in tensors.items()}

    def saved_as(key: str) -> str:
        part, leaf = tensors[key][2], tensors[key][4]
        return f"{adapter_keys.PREFIX}{modules[key]}.{part}{'' if 'magnitude' in part else leaf or ''}"

    values = ((saved_as(key), read_tensor(state.folder, state.stored[key])) for key in tensors)
    write_tensors(folder, values, "adapter_model.safetensors", shard_bytes=float("inf"))
    ranks = {modules[key]: state.stored[key].shape[0] for key, match in tensors.items() if match[2].endswith("_A")}
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha or 2 * rank,
        "target_modules": sorted(ranks),
        "rank_pattern": {module: module_rank for module, module_rank in ranks.items() if module_rank != rank},
        "use_dora": any("magnitude" in match[2] for match in tensors.values()),
        "lora_bias": any(match[4] == ".bias" for match in tensors.values()),
        "fan_in_fan_out": bool(base.layout and base.layout.transposed),
    }
    write_json(folder / ADAPTER_CONFIG, config)
    scale = f"lora_alpha {config['lora_alpha']:g} at rank {rank}"
    if alpha:
        return base, in_folder(folder), f"Took {scale}. The files do not record it, so nothing can confirm it."
    return (
        base,
        in_folder(folder),
        f"ASSUMED {scale}, since the files do not record it. If yours differs, so does the copy: give --lora-alpha.",
    )
