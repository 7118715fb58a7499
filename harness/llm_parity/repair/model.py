"""Mends a full checkpoint. No value changes."""

import shutil
from dataclasses import replace
from pathlib import Path

from llm_parity.checkpoints.checkpoint import CONFIG, Checkpoint
from llm_parity.checkpoints.inspection import inspect_model
from llm_parity.checkpoints.inspection.files import duplicated
from llm_parity.checkpoints.tensor_files import read_tensor
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.repair.outcome import RefusedError

_WRAPPERS = ("base_model.model.", "_orig_mod.", "module.", "language_model.", "model.")
_MENDED = {
    "two-weight-sets": "Dropped the second set of weights ({where}).",
    "spare-weight-set": "Dropped the second set of weights ({where}).",
    "stray-bin": "Left out {where}, which is not weights.",
    "pickled-weights": "Converted the weights from .bin to safetensors.",
    "index-mismatch": "Wrote the weights again, so that no index disagrees with them.",
    "index-missing": "Wrote the weights again, with an index if they need one.",
    "tensor-duplicated": "Kept one of the equal copies of {where}.",
    "tied-head-differs": "Set tie_word_embeddings to false, since the head is not the embedding.",
    "config-encoding": "Saved {where} as plain UTF-8.",
}


def copy_settings(source: Checkpoint, folder: Path) -> None:
    """Configs and tokenizer, with JSON as plain UTF-8; and the model card and licence."""
    cards = [name for name in source.files if name.lower().startswith(("readme", "license", "licence", "notice"))]
    for name in {*source.small_files, *cards}:
        shutil.copyfile(source.folder / name, folder / name)
        with (folder / name).open("rb") as file:
            marked = file.read(1) in (b"\xef", b"\xff", b"\xfe")
        if marked and name.endswith(".json"):
            write_json(folder / name, source.json(name))


def without_wrapper(model: Checkpoint) -> tuple[Checkpoint, str | None]:
    """A view with the keys that were meant, where a wrapper such as torch.compile put its name in front of all."""
    if not model.expected or model.expected.keys() & model.tensors.keys():
        return model, None
    for prefix in _WRAPPERS:
        meant = replace(model, renamed={key.replace(prefix, "", 1): info for key, info in model.stored.items()})
        if meant.expected.keys() <= meant.tensors.keys():
            return meant, prefix
    return model, None


def write_mended(source: Checkpoint, folder: Path) -> tuple[Checkpoint, list[str]]:
    """Returns the source as it was meant to be read, and what was changed."""
    for key, files in duplicated(source).items():
        first, *others = (read_tensor(source.folder, source.tensors_in(file)[key]) for file in files)
        if not all(first.equal(other) for other in others):
            raise RefusedError(f"{key} has different values in {' and '.join(files)}, and nothing says which is meant.")
    model, prefix = without_wrapper(source)
    findings = inspect_model(model)
    if lasting := [found for found in findings if found.severity == "error" and found.code not in _MENDED]:
        raise RefusedError(lasting[0].message)
    changes = [_MENDED[found.code].format(where=found.where) for found in findings if found.code in _MENDED]
    copy_settings(source, folder)
    if any(found.code == "tied-head-differs" for found in findings):
        write_json(folder / CONFIG, {**source.config, "tie_word_embeddings": False})
    write_tensors(
        folder, ((info.key.replace(prefix or "", "", 1), model.read(name)) for name, info in model.tensors.items())
    )
    return model, [*dict.fromkeys(changes), *([f"Took the prefix {prefix!r} off every key."] if prefix else [])]
