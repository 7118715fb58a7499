"""Records each image's pixels, and the output of each module of the vision tower."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .host import ImageKey, Undo, wrap
from .taps import Sink

_MOST_BYTES = 2**31
"""For all modules together. Past its share, a module's rows are only counted."""


class TowerRecorder(Sink):
    def __init__(self, folder: Path, modules: dict[str, Any], index_of: Callable[[str], int]) -> None:
        super().__init__()
        self._folder, self._modules, self._index_of = folder, modules, index_of
        self._calls: list[dict[str, Any]] = []
        self._files: dict[str, dict[str, Any]] = {}
        self._rows: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._bytes_before: Counter[str] = Counter()
        self._rows_before: Counter[str] = Counter()
        self._is_in_call = False
        folder.mkdir()

    def attach(self) -> list[Undo]:
        """A module that is marked for compiling passes hooks by, also in eager mode."""
        return [wrap(module, "forward", partial(self._around, name)) for name, module in self._modules.items()]

    def _around(self, name: str, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        output = forward(*args, **options)
        if self._is_in_call:
            self.guarded(self.note, name, output[0] if isinstance(output, (tuple, list)) else output)
        return output

    def note(self, key: str, rows: torch.Tensor) -> None:
        if not isinstance(rows, torch.Tensor):
            return
        rows, dtype = rows.reshape(-1, rows.shape[-1]), str(rows.dtype).split(".")[1]
        kind = {"dtype": dtype, "width": rows.shape[1]}
        stored = self._files.setdefault(key, {"file": f"{len(self._files)}.bin", **kind})
        self._rows[key] += len(rows)
        if not kind.items() <= stored.items():
            stored["width"] = 0  # Its rows differ from image to image, and so are no table.
        room = max(0, _MOST_BYTES // len(self._modules) - self._bytes[key])
        kept = rows[: room // (rows.shape[1] * rows.element_size())]
        with (self._folder / stored["file"]).open("ab") as file:
            file.write(kept.contiguous().flatten().view(torch.uint8).cpu().numpy().tobytes())
        self._bytes[key] += rows.numel() * rows.element_size()

    def note_pixels(self, image: ImageKey, pixels: torch.Tensor) -> None:
        if (request := self._index_of(image[0])) >= 0:
            path = self._folder / f"{request}-{image[1]}.safetensors"
            self.guarded(save_file, {"pixels": pixels.cpu().contiguous().clone()}, path)

    def begin_call(self) -> None:
        self._is_in_call, self._rows_before, self._bytes_before = True, self._rows.copy(), self._bytes.copy()

    def end_call(self, images: list[ImageKey]) -> None:
        self._is_in_call, numbered = False, [(self._index_of(name), number) for name, number in images]
        if numbered and all(request >= 0 for request, _ in numbered):
            self._calls.append({"images": numbered, "ends": dict(self._rows)})
        else:
            self.guarded(self._drop_call)

    def _drop_call(self) -> None:
        """Another client's image was among them."""
        self._rows, self._bytes = self._rows_before, self._bytes_before
        for key, stored in self._files.items():
            with (self._folder / stored["file"]).open("ab") as file:
                file.truncate(min(file.tell(), self._bytes[key]))

    def finish(self) -> None:
        index = {"problem": self.problem, "calls": self._calls, "modules": self._files}
        (self._folder / "index.json").write_text(json.dumps(index))
