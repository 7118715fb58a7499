"""Fixes a full checkpoint. No value changes."""

import shutil
from pathlib import Path

from llm_parity.checkpoints.checkpoint import CONFIG, Checkpoint, in_folder, is_read_by_loaders
from llm_parity.checkpoints.inspection import inspect_model
from llm_parity.checkpoints.inspection.agreement import rope_as_before
from llm_parity.checkpoints.inspection.files import duplicated
from llm_parity.checkpoints.tensor_files import read_tensor
from llm_parity.checkpoints.wrapped import as_meant
from llm_parity.checkpoints.writer import write_json, write_tensors
from llm_parity.repair.outcome import RefusedError

_FIXED = {
    "two-weight-sets": "Dropped the second set of weights ({where}).",
    "spare-weight-set": "Dropped the second set of weights ({where}).",
    "stray-bin": "Left out {where}, which is not weights.",
    "pickled-weights": "Converted the weights from .bin to safetensors.",
    "index-mismatch": "Wrote the weights again, so that no index disagrees with them.",
    "index-missing": "Wrote the weights again, with an index if they need one.",
    "tensor-duplicated": "Kept one of the equal copies of {where}.",
    "tied-head-differs": "Set tie_word_embeddings to false, since the head is not the embedding.",
    "rope-spelling": "Wrote RoPE's settings into config.json as transformers 4 reads them too.",
    "config-encoding": "Saved {where} as plain UTF-8.",
}


def copy_settings(source: Checkpoint, folder: Path) -> None:
    """Copy configs and tokenizer, with JSON as plain UTF-8; and the model card and licence."""
    cards = [name for name in source.files if name.lower().startswith(("readme", "license", "licence", "notice"))]
    for name in {*source.small_files, *source.module_files, *cards}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)
        with (folder / name).open("rb") as file:
            marked = file.read(1) in (b"\xef", b"\xff", b"\xfe")
        if marked and name.endswith(".json") and is_read_by_loaders(name):
            write_json(folder / name, source.json(name))


def without_stale_quantisation(source: Checkpoint, staging: Path) -> Checkpoint | None:
    """Return a view of it in `staging`, where its config names a quantisation that no tensor has."""
    findings = inspect_model(source) if source.quantisation else []
    if not any(finding.mend and finding.code in ("bnb-state", "quantisation-mismatch") for finding in findings):
        return None
    for name in {*source.files} - {CONFIG}:
        (staging / name).symlink_to((source.folder / name).absolute())
    write_json(staging / CONFIG, {key: value for key, value in source.config.items() if key != "quantization_config"})
    return in_folder(staging, trusted=source.trusted)


def write_repaired(source: Checkpoint, folder: Path) -> tuple[Checkpoint, list[str]]:
    """Return the source as it was meant to be read, and what was changed."""
    for key, files in duplicated(source).items():
        first, *others = (read_tensor(source.folder, source.tensors_in(file)[key]) for file in files)
        if not all(first.equal(other) for other in others):
            raise RefusedError(f"{key} has different values in {' and '.join(files)}, and nothing says which is meant.")
    model, _ = as_meant(source) or (source, "")
    findings = inspect_model(model)
    if lasting := [finding for finding in findings if finding.severity == "error" and finding.code not in _FIXED]:
        raise RefusedError(lasting[0].message)
    changes = [_FIXED[finding.code].format(where=finding.where) for finding in findings if finding.code in _FIXED]
    copy_settings(source, folder)
    untied = {"tie_word_embeddings": False} if any(finding.code == "tied-head-differs" for finding in findings) else {}
    if settings := untied | rope_as_before(source.config):
        write_json(folder / CONFIG, source.config | settings)
    write_tensors(folder, ((key, read_tensor(model.folder, info)) for key, info in model.stored.items()))
    renamed = sum(key != info.key for key, info in model.stored.items())
    return model, [*dict.fromkeys(changes), *([f"Took the wrapper's name out of {renamed} keys."] if renamed else [])]
