"""What a checkpoint is for. Engines go by the same signs: sentence-transformers' files, and the class in the config."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from llm_parity.errors import InputError
from llm_parity.records.pooling import Task
from llm_parity.system.files import read_text

MODULES = "modules.json"
_BARE = re.compile(r"(?<!Head)(?<!LM)Model$")
_FOR_EACH_TOKEN = re.compile(r"TokenClassification$|MaskedLM$|QuestionAnswering$")


def modules_in(folder: Path) -> list[dict[str, str]]:
    """Return sentence-transformers' modules. None of their folders leads out of the checkpoint's."""
    if not (folder / MODULES).is_file():
        return []
    try:
        listed = json.loads(read_text(folder / MODULES, limit_mb=1))
        modules = [{"path": str(module["path"]), "type": str(module["type"])} for module in listed]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{folder / MODULES} does not list modules with a path and a type. Export it again.") from None
    for path in (PurePosixPath(module["path"]) for module in modules):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{folder / MODULES} names {path}, which is outside its folder. Export it again.")
    return modules


def module_folders(folder: Path) -> list[str]:
    return [module["path"] for module in modules_in(folder) if PurePosixPath(module["path"]).parts]


def has_pooling(folder: Path) -> bool:
    return any(module["type"].endswith(".Pooling") for module in modules_in(folder))


def task_of(folder: Path, config: dict[str, Any]) -> Task:
    classes = [str(name) for name in config.get("architectures") or ()]
    if has_pooling(folder):
        return "embed"
    if classes and all(name.endswith("SequenceClassification") for name in classes):
        labels = config.get("id2label")
        count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
        return "score" if count == 1 else "classify"
    return "embed" if classes and "auto_map" not in config and all(map(_BARE.search, classes)) else "generate"


def unknown_class(config: dict[str, Any]) -> str | None:
    """Return the model's class where it gives an answer for each token, which no check is for."""
    classes = [str(name) for name in config.get("architectures") or ()]
    return classes[0] if classes and "auto_map" not in config and all(map(_FOR_EACH_TOKEN.search, classes)) else None
