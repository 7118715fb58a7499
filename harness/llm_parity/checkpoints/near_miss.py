"""Why a folder is no model, where the files around it show that."""

import re
import shlex
from itertools import islice
from pathlib import Path

from llm_parity.checkpoints.checkpoint import ADAPTER_CONFIG, CONFIG
from llm_parity.records.finding import listing

_MOST_FOLDERS = 500
_SHARDS = {
    r"(bf16_)?zero_pp_rank_\d+.*|mp_rank_\d+_model_states\.pt": "DeepSpeed's shards. Gather them with zero_to_fp32.py",
    r"__\d+_\d+\.distcp": "FSDP's shards. Gather them with `accelerate merge-weights`",
    r"model_world_size_\d+_rank_\d+\.pt": "verl's shards. Gather them with its model merger",
}


def _folders_below(folder: Path) -> list[Path]:
    below = (path for pattern in ("*/", "*/*/") for path in folder.glob(pattern))
    return [path for path in islice(below, _MOST_FOLDERS) if not path.name.startswith(".")]


def _is_model(folder: Path) -> bool:
    has_weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*_model*.bin"))
    return has_weights and any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))


def _in_order(folder: Path) -> list[str]:
    """Return a sort key by which checkpoint-1000 comes after checkpoint-500."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", str(folder))]


def what_is_near(folder: Path) -> str | None:
    """Return what to do in place of naming this folder."""
    below = _folders_below(folder)
    models = sorted(filter(_is_model, below), key=_in_order)
    if models := models or [path for path in [folder.absolute().parent] if _is_model(path)]:
        others = f" (others: {listing(path.relative_to(folder) for path in models[:-1])})" if models[1:] else ""
        return f"The model is in {models[-1]}{others}.\nNext: parity check {shlex.quote(str(models[-1]))}"
    names = [path.name for place in (folder, *below) for path in islice(place.glob("*"), _MOST_FOLDERS)]
    shards = next(
        (text for pattern, text in _SHARDS.items() if any(re.fullmatch(pattern, name) for name in names)), None
    )
    return shards and f"Its weights were never gathered from the ranks: it has {shards}."
