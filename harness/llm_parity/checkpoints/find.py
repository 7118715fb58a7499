"""From what the user typed to a checkpoint: a folder, a file, a folder of the hub's cache, or a hub id."""

import re
from dataclasses import replace
from pathlib import Path

from llm_parity.checkpoints import hub
from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint, in_folder
from llm_parity.checkpoints.near_miss import what_is_near
from llm_parity.checkpoints.tasks import unknown_class
from llm_parity.checkpoints.tensor_files import refuse_pointer
from llm_parity.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class BaseNotFoundError(InputError):
    pass


def absolute(source: str) -> str:
    """Return a local path in a form that holds from any working folder. Links stay as they are."""
    path = Path(source).expanduser()
    return str(path.absolute()) if source and path.exists() else source


def short_name(source: str) -> str:
    cached = re.search(r"models--(?:[^/]+?--)?([^/]+)(/snapshots/[^/]+)?/?$", source)
    return cached[1] if cached else Path(source).resolve().name.removesuffix(".gguf")


def find(source: str, revision: str | None = None, weights: bool = True) -> Checkpoint:
    path = Path(absolute(source))
    if source and path.is_file() and path.suffix == ".gguf":
        if not refuse_pointer(path).startswith(b"GGUF"):
            raise InputError(f"{path} is not a GGUF file. Download or convert it again.")
        return Checkpoint(str(path), path.parent, (path.name,), gguf=path.name)
    if source and path.is_file():
        raise InputError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights: {path.parent}")
    if source and path.is_dir():
        checkpoint = _local(path, revision)
    elif _HUB_ID.fullmatch(source):
        checkpoint = hub.fetch(source, revision, weights)
    else:
        raise InputError(f"{source!r} does not exist. Give a folder, or a hub id such as HuggingFaceTB/SmolLM2-135M.")
    if CONFIG not in checkpoint.files and ADAPTER_CONFIG not in checkpoint.files:
        if near := not checkpoint.is_on_hub and what_is_near(checkpoint.folder):
            raise InputError(f"{source} is not itself a model. {near}")
        raise InputError(f"{source} has neither {CONFIG} nor {ADAPTER_CONFIG}. Name a folder from save_pretrained.")
    if checkpoint.is_adapter and CONFIG in checkpoint.files and not checkpoint.weight_files:
        checkpoint = replace(checkpoint, files=tuple(name for name in checkpoint.files if name != ADAPTER_CONFIG))
    return checkpoint


def _local(folder: Path, revision: str | None) -> Checkpoint:
    if not (folder / "snapshots").is_dir() or (folder / CONFIG).exists():
        return in_folder(folder, folder.name if folder.parent.name == "snapshots" else None)
    name = revision or "main"
    pointer = folder / "refs" / name
    commit = pointer.read_text().strip() if pointer.is_file() else name
    snapshots = sorted((folder / "snapshots").iterdir())
    matches = [path for path in snapshots if path.name.startswith(commit)] or ([] if revision else snapshots)
    if len(matches) != 1:
        names = ", ".join(path.name for path in snapshots) or "none"
        raise InputError(f"{folder} has no one snapshot for {name!r}. Choose with --revision: {names}.")
    return in_folder(matches[0], matches[0].name)


def find_base(adapter: Checkpoint, base: str | None, weights: bool = True) -> Checkpoint:
    """Return the model that an adapter belongs on: `base` if given, else the one that the adapter names."""
    if base:
        checkpoint = find(base, weights=weights)
    else:
        named = adapter.config.get("base_model_name_or_path")
        try:
            if not isinstance(named, str) or not named:
                raise InputError(f"{ADAPTER_CONFIG} names none.")
            beside = [folder / named for folder in (Path(), adapter.folder.parent) if (folder / named).is_dir()]
            checkpoint = find(str(beside[0]) if beside else named, adapter.config.get("revision"), weights)
        except InputError as error:
            raise BaseNotFoundError(
                f"{adapter.source} is an adapter, and its base model cannot be found. {error} Name it with --base."
            ) from None
    if checkpoint.is_adapter:
        raise BaseNotFoundError(
            f"{checkpoint.source} is an adapter, not a base model. Name the full model with --base."
        )
    return checkpoint


def require_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Read every header, so that a damaged file is refused before any work starts."""
    if checkpoint.gguf:
        return checkpoint
    if absent := sorted(set(checkpoint.weight_map.values()) - set(checkpoint.files)):
        raise InputError(f"{checkpoint.source} lacks {absent[0]}, which its index lists. Download or copy it again.")
    if not checkpoint.stored:
        wanted = "adapter_model" if checkpoint.is_adapter else "model"
        near = None if checkpoint.is_on_hub else what_is_near(checkpoint.folder)
        raise InputError(
            f"{checkpoint.source} has no weights that transformers reads, such as {wanted}.safetensors. "
            + (near or "Download it whole, or export it with save_pretrained.")
        )
    return checkpoint


def require_known_task(model: Checkpoint) -> None:
    if model.task == "generate" and (name := unknown_class(model.config)):
        raise InputError(
            f"{model.source} is a {name}, which answers for each token. Only models that generate, embed, rerank or "
            "classify a whole text can be checked."
        )
