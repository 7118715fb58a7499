"""A chat with images, and what an engine's vision tower did with them."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llm_parity.records.base import Record, stored_only_if_set

if TYPE_CHECKING:
    import torch

IMAGES = "images"
"""The check of all that comes before the language model, and the scenario."""
PROCESSOR = "processor"
"""The name of that step where it is the first fault."""
_FOLDER = "tower"


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def images_in(messages: Iterable[dict[str, Any]]) -> tuple[str, ...]:
    parts = (part for said in messages if isinstance(said.get("content"), list) for part in said["content"])
    return tuple(part["image_url"]["url"] for part in parts if "image_url" in part)


class ImageChat(Record):
    messages: tuple[dict[str, Any], ...]
    """As OpenAI's API has them, with data URLs."""
    text: str | None = stored_only_if_set(None)
    """The prompt that stands for them, where the model has no chat template."""

    @property
    def images(self) -> tuple[str, ...]:
        return images_in(self.messages)


@dataclass(frozen=True)
class TowerCall:
    """One run of the tower. Its rows are those of its images, end to end."""

    images: list[tuple[int, int]]
    """The request, and the image's number in it."""
    ends: dict[str, int]
    """How many rows each module had given by its end."""


class TowerTrace:
    """The first rank's pixels for each image, and the output of each of the tower's modules."""

    def __init__(self, capture_folder: Path) -> None:
        self._folder = capture_folder / _FOLDER
        index = json.loads((self._folder / "index.json").read_text())
        self.problem: str | None = index["problem"]
        self.calls = [
            TowerCall([(int(request), int(at)) for request, at in call["images"]], dict(call["ends"]))
            for call in index["calls"]
        ]
        self.modules: dict[str, dict[str, Any]] = index["modules"]

    @staticmethod
    def is_in(capture_folder: Path) -> bool:
        return (capture_folder / _FOLDER / "index.json").is_file()

    def pixels(self, request: int, number: int) -> torch.Tensor | None:
        from safetensors.torch import load_file

        path = self._folder / f"{request}-{number}.safetensors"
        return load_file(path)["pixels"] if path.is_file() else None

    def rows(self, module: str, start: int, count: int) -> torch.Tensor | None:
        """Return None for rows that were not kept."""
        import torch

        stored = self.modules[module]
        dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(stored["dtype"], torch.float32)
        path, row_bytes = self._folder / Path(stored["file"]).name, int(stored["width"]) * dtype.itemsize
        if not path.is_file() or path.stat().st_size < (start + count) * row_bytes:
            return None
        data = np.fromfile(path, np.uint8, count * row_bytes, offset=start * row_bytes)
        return torch.from_numpy(data).view(dtype).view(count, -1)
