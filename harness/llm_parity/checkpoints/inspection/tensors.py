"""The tensors in the files, against those that the config calls for."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import abridged, file_finding, stale_config
from llm_parity.checkpoints.inspection.quantised import inspect_quantised
from llm_parity.checkpoints.inspection.saving import saved_wrapped, ungathered
from llm_parity.checkpoints.schemes.keys import is_bnb_state, is_state, part_of
from llm_parity.checkpoints.stored_schemes import is_stored_quantised
from llm_parity.checkpoints.weights import is_transposed
from llm_parity.records.finding import Finding

if TYPE_CHECKING:
    import torch

# Buffers that old releases of transformers saved, and that every loader skips.
_LEFTOVER = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\.attn\.(masked_)?bias$")
_MOST_SEARCHED = 32 * 2**30
_AGAIN = "Download or export the checkpoint again."


def inspect_tensors(model: Checkpoint) -> Iterator[Finding]:
    layout, tensors, expected = model.layout, model.tensors, model.expected
    yield from abridged(list(_bnb_state(model)))
    if layout is None or model.unknown_quantisation:
        what = model.unknown_quantisation or f"{model.config['model_type']} checkpoints"
        yield file_finding("layout-unknown", f"The tensors of {what} are not known, so they were not counted.")
        return
    if not tensors and not model.has_data:
        yield file_finding("data-not-read", "The weights are pickled and have no header, so they were not counted.")
        return
    if cause := ungathered(model) or saved_wrapped(model):
        yield cause
        return
    yield from inspect_quantised(model)
    if model.has_data and model.weight_bytes > _MOST_SEARCHED:
        yield file_finding(
            "data-not-read", "The weights are large, so they are searched for NaN only if the logits have one."
        )
    elif model.has_data:
        yield from inspect_finiteness(model, [name for name in tensors if name in layout.parameters])
    head, embedding = layout.head_tensor, layout.embedding_tensor
    text = "{} is in no weight file, so the engine runs on uninitialised memory. " + _AGAIN
    yield from abridged(
        [file_finding("tensor-missing", text.format(name), name) for name in expected if name not in tensors]
    )
    text = (
        "{} belongs to no module of the model in config.json. transformers skips it, and an engine skips it or fails "
        "to load. Check config.json (sizes, biases, number of layers) and the key's name."
    )
    harmless = "|".join([_LEFTOVER.pattern, *layout.ignored])
    extra = [
        n for n in tensors if n not in layout.parameters and not _is_state(model, n) and not re.search(harmless, n)
    ]
    yield from abridged([file_finding("tensor-unexpected", text.format(name), name) for name in extra])
    text = "{} has shape {}, and config.json calls for {}. Fix config.json, or export the checkpoint again."
    yield from abridged(
        [
            file_finding("tensor-shape", text.format(name, list(tensors[name].shape), list(shape)), name)
            for name, shape in expected.items()
            if name in tensors and not _fits(model, name, shape)
        ]
    )
    if head not in expected and head in tensors and embedding in tensors:
        if not model.has_data:
            yield file_finding("data-not-read", f"{head} was not compared with the embedding that it is tied to.", head)
        elif not model.read(head).equal(model.read(embedding)):
            yield file_finding(
                "tied-head-differs",
                f"config.json ties {head} to the embedding, and the file holds another one. transformers uses the "
                "file's, and an engine may not. Set tie_word_embeddings to false: `parity repair` does.",
                head,
            )


def inspect_finiteness(checkpoint: Checkpoint, names: list[str] | None = None) -> list[Finding]:
    """Read every tensor, or those named, and report any that is not finite."""
    findings = []
    for name in checkpoint.tensors if names is None else names:
        if "float" not in checkpoint.tensors[name].dtype:
            continue
        values = checkpoint.read(name)
        if not _LEFTOVER.search(name) and (count := _not_finite(values)):
            text = (
                f"{name} has {count:,} of {values.numel():,} values that are NaN or infinite, so nothing computed from "
                "it is a number. Training diverged or the file is damaged: use an earlier checkpoint."
            )
            findings.append(file_finding("tensor-not-finite", text, name))
    return abridged(findings)


def _not_finite(values: "torch.Tensor") -> int:
    if values.element_size() > 1 and values.sum().isfinite():  # Many times quicker than counting.
        return 0
    return sum(int((~part.float().isfinite()).sum()) for part in values.flatten().split(2**24))


def _is_state(model: Checkpoint, name: str) -> bool:
    if not model.declared:
        return is_bnb_state(name)
    # GPTQ's writers give every quantised module a bias.
    return is_state(name) or part_of(re.sub("bias$", "weight", name), "g_idx") in model.tensors


def _fits(model: Checkpoint, name: str, shape: tuple[int, ...]) -> bool:
    info = model.tensors[name]
    if model.declared and is_stored_quantised(model, name):
        return True  # Its shape was held against its scheme.
    if model.bnb_bits == 4 and info.shape[1:] == (1,):
        return info.nbytes == (math.prod(shape) + 1) // 2
    return info.shape == (shape[::-1] if info.dtype == "int8" and is_transposed(model, name) else shape)


def _bnb_state(model: Checkpoint) -> Iterator[Finding]:
    tensors = model.tensors
    if not model.quantisation and (state := next((name for name in tensors if is_bnb_state(name)), None)):
        yield file_finding(
            "bnb-state", f"{state} is BNB state, but config.json has no quantization_config. {_AGAIN}", state
        )
    if not model.bnb_bits:
        return
    quantised = False
    for name, info in tensors.items():
        if not name.endswith(".weight"):
            continue
        if model.bnb_bits == 8:
            needed = [name.removesuffix("weight") + "SCB"] if info.dtype == "int8" else []
        else:
            needed = _state_of_4bit(model, name) if info.shape[1:] == (1,) else []
        quantised |= bool(needed)
        if absent := [key for key in needed if key not in tensors]:
            yield file_finding(
                "bnb-state", f"{name} is quantised, and cannot be decoded without {absent[0]}. {_AGAIN}", name
            )
    if tensors and not quantised:
        yield stale_config("bnb-state")


def _state_of_4bit(model: Checkpoint, name: str) -> list[str]:
    state = f"{name}.quant_state.bitsandbytes__{model.quantisation.get('bnb_4bit_quant_type', 'fp4')}"
    needed = [f"{name}.absmax", f"{name}.quant_map", state]
    nested = [f"{name}.nested_absmax", f"{name}.nested_quant_map"]
    scales = model.tensors.get(needed[0])
    return needed + nested if scales is not None and scales.dtype == "uint8" else needed
