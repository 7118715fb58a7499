"""Records one rank's rows to disk as the engine runs, and replaces those that it is told to."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from parity_host import Host, Step, Undo
from parity_points import Sink, attach

_MOST_UNWRITTEN = 2**24


class Recorder(Sink):
    def __init__(
        self,
        host: Host,
        folder: str,
        taps: list[dict[str, Any]],
        recorded: list[int] | None,
        without_logits: list[int],
        forced: list[list[int]] | None,
        prompt_lengths: list[int],
        replacements: str | None,
    ) -> None:
        super().__init__()
        self._folder = Path(folder) / f"rank{host.rank}"
        self._folder.mkdir(parents=True)
        self._index: dict[str, Any] = {"rank": host.rank, "taps": {}}
        self._index |= {"rows": [], "logit_rows": [], "logit_steps": [], "steps": []}
        self._recorded = set(range(len(prompt_lengths)) if recorded is None else recorded)
        self._without_logits = set(without_logits)
        self._forced, self._prompt_lengths = forced, prompt_lengths
        self._requests: dict[str, int] = {}
        self._choosing: list[tuple[int, int]] = []
        self._keys: list[tuple[int, int]] = []
        self._kept: list[int] = []
        self._counts: dict[str, int] = {}
        self._unwritten: dict[str, list[bytes]] = {}
        self._unwritten_bytes = 0
        self._replacements: dict[str, torch.Tensor] = {}
        self._replacement_rows: dict[tuple[int, ...], int] = {}
        self._undo: list[Undo] = []
        self.guarded(self._attach, host, taps, replacements)

    def _attach(self, host: Host, taps: list[dict[str, Any]], replacements: str | None) -> None:
        self._undo.append(host.watch_steps(partial(self.guarded, self._begin_step)))
        self._undo.append(host.watch_logits(self.hook(self._take_logits)))
        if replacements:
            from safetensors.torch import load_file

            self._replacements = load_file(replacements)
            self._replacement_rows = {tuple(key): at for at, key in enumerate(self._replacements["rows"].tolist())}
        if taps:
            self._undo.append(host.watch_inputs(self.hook(self._note_rows)))
        for tap in taps:
            self._undo += attach(host, tap, self)

    def expect(self, requests: dict[str, int]) -> None:
        self._requests = requests

    def _begin_step(self, step: Callable[[], Step]) -> None:
        self.count = 0
        # vLLM adds a random suffix to the id that it was given.
        spans = [(self._requests[name.split("-")[0]], *span) for name, *span in step()]
        self._keys = [(request, start + at) for request, start, count, _ in spans for at in range(count)]
        self._choosing = [
            (request, start + at) for request, start, count, drafts in spans for at in range(count - drafts - 1, count)
        ]
        self._kept = [row for row, (request, _) in enumerate(self._keys) if request in self._recorded]
        self._index["steps"].append([span[:3] for span in spans])
        self.count = len(self._keys)

    def _note_rows(self, inputs: Callable[[], tuple[list[int], list[int]]]) -> None:
        """Notes what the model really got, for the harness to check against the requests."""
        tokens, positions = inputs()
        step = len(self._index["steps"]) - 1
        self._index["rows"] += [(self._keys[row][0], positions[row], step, tokens[row]) for row in self._kept]

    def replace(self, key: str, rows: torch.Tensor) -> list[int]:
        if key not in self._replacements:
            return []
        found = [row for row, at in enumerate(self._keys) if at in self._replacement_rows]
        given = self._replacements[key][[self._replacement_rows[self._keys[row]] for row in found]]
        rows[found] = given.to(rows).view(-1, *rows.shape[1:])
        return found

    def _take_logits(self, logits: torch.Tensor) -> None:
        # What follows in this step is for the prompt's log-probabilities, or a draft model's, which may share modules.
        self.count, lasts = 0, self._choosing
        if len(logits) != len(lasts):
            return
        indexes = [position + 1 - self._prompt_lengths[request] for request, position in lasts]
        chosen = [row for row, index in enumerate(indexes) if index >= 0]
        if self._index["rank"] == 0:
            kept = [row for row in chosen if lasts[row][0] not in self._without_logits]
            self._write("logits", logits if len(kept) == len(logits) else logits[kept])
            self._index["logit_rows"] += [lasts[row] for row in kept]
            self._index["logit_steps"] += [len(self._index["steps"]) - 1] * len(kept)
        if self._forced is None:
            return
        for row in chosen:
            tokens = self._forced[lasts[row][0]]
            # Async scheduling runs one step past a stop, and throws that step's token away.
            if indexes[row] < len(tokens):
                logits[row] = -1e4
                logits[row, tokens[indexes[row]]] = 0

    def note(self, key: str, rows: torch.Tensor) -> None:
        whole = len(self._kept) == len(self._keys)  # Picking rows takes many times as long as writing them.
        self._write(key, rows[: len(self._keys)] if whole else rows[self._kept])

    def _write(self, key: str, rows: torch.Tensor) -> None:
        if not len(rows):
            return
        taps, rows = self._index["taps"], rows.flatten(1)
        if key not in taps:
            taps[key] = {"file": f"{len(taps)}.bin", "dtype": str(rows.dtype).split(".")[1], "width": rows.shape[-1]}
        data = rows.contiguous().view(torch.uint8).cpu().numpy().tobytes()
        self._unwritten.setdefault(taps[key]["file"], []).append(data)
        self._unwritten_bytes += len(data)
        self._counts[key] = self._counts.get(key, 0) + len(rows)
        if self._unwritten_bytes > _MOST_UNWRITTEN:
            self._flush()

    def _flush(self) -> None:
        while self._unwritten:
            name, parts = self._unwritten.popitem()
            with (self._folder / name).open("ab") as file:
                file.writelines(parts)
        self._unwritten_bytes = 0

    def finish(self) -> None:
        self.guarded(self._flush)
        for undo in reversed(self._undo):
            undo()
        for key, count in self._counts.items():
            if count != len(self._index["logit_rows" if key == "logits" else "rows"]):
                del self._index["taps"][key]
        (self._folder / "index.json").write_text(json.dumps({**self._index, "problem": self.problem}))
