"""Mistakes in how a trained model was saved. Each explains many tensors that are missing or misshapen."""

import math

from llm_parity.checkpoints import wrapped
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.records.finding import Finding

_GATHER = (
    "Save again with every shard gathered: under DeepSpeed, with stage3_gather_16bit_weights_on_model_save or "
    "zero_to_fp32.py; under FSDP, with a full state dict."
)


def ungathered(checkpoint: Checkpoint) -> Finding | None:
    """Find weights that were saved from one rank. ZeRO-3 leaves a rank empty tensors, and FSDP flat slices."""
    tensors, count = checkpoint.tensors, len(checkpoint.tensors)
    if empty := [name for name, info in tensors.items() if info.shape == (0,)]:
        text = f"ZeRO-3's shards were not gathered before saving: {len(empty)} of {count} tensors are empty"
        return file_finding("shards-not-gathered", f"{text}, such as {empty[0]}. {_GATHER}", empty[0])

    def is_slice(name: str) -> bool:
        wanted, info = checkpoint.expected.get(name, ()), tensors[name]
        is_cut = len(wanted) == 2 and info.size < math.prod(wanted) and not checkpoint.quantisation
        is_lora = name.endswith(("lora_A.weight", "lora_B.weight"))
        return name.endswith("flat_param") or (len(info.shape) == 1 and (is_cut or is_lora))

    if flat := list(filter(is_slice, tensors)):
        text = (
            f"FSDP's shards were not gathered before saving: {len(flat)} of {count} tensors are one rank's flat slice"
        )
        return file_finding("shards-not-gathered", f"{text}, such as {flat[0]}. {_GATHER}", flat[0])
    return None


def saved_wrapped(model: Checkpoint) -> Finding | None:
    if (meant := wrapped.as_meant(model)) is None:
        return None
    if of_adapter := wrapped.adapter_tensors(model):
        alpha = 2 * wrapped.rank_of(model)
        text = (
            f"This is a PEFT model's whole state, saved without merging: the base's tensors lie under other names, "
            f"beside {len(of_adapter)} of the adapter's, so no engine finds them. No tensor is lost, but the files do "
            f"not record lora_alpha. The command takes it as {alpha}, twice the rank: put in the one you trained with."
        )
        finding = file_finding("peft-state", text)
        return finding.but(mend=(*finding.mend, "--lora-alpha", str(alpha)))
    moved = {key: info.key for key, info in meant[0].stored.items() if key != info.key}
    right, wrong = next(iter(moved.items()))
    text = (
        f"The model was saved with a wrapper around it, which renamed {len(moved)} of its {len(model.stored)} tensors: "
        f"{wrong} should be {right}. Loaders find nothing under the names that they need. No tensor is lost."
    )
    return file_finding("keys-renamed", text)
