"""Records one rank's rows to disk as the engine runs, and replaces those that it is told to."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from parity_steps import Layout, watch_steps, wrap

_MOST_UNWRITTEN = 2**24


class Recorder:
    """A probe that fails is noted as a problem. It never fails the engine."""

    def __init__(
        self,
        runner: Any,
        rank: int,
        folder: str,
        taps: list[dict[str, Any]],
        recorded: list[int] | None,
        forced: list[list[int]] | None,
        prompt_lengths: list[int],
        replacements: str | None,
    ) -> None:
        self._folder = Path(folder) / f"rank{rank}"
        self._folder.mkdir(parents=True)
        self._index: dict[str, Any] = {"rank": rank, "problem": None, "taps": {}, "rows": [], "logit_rows": []}
        self._index["steps"] = []
        self._recorded = set(range(len(prompt_lengths)) if recorded is None else recorded)
        self._forced, self._prompt_lengths = forced, prompt_lengths
        self._requests: dict[str, int] = {}
        self._step: list[tuple[int, int, int]] = []
        self._keys: list[tuple[int, int]] = []
        self._kept: list[int] = []
        self._awaits_logits = False
        self._counts: dict[str, int] = {}
        self._unwritten: dict[str, list[bytes]] = {}
        self._unwritten_bytes = 0
        self._replacements: dict[str, torch.Tensor] = {}
        self._replacement_rows: dict[tuple[int, ...], int] = {}
        self._undo: list[Callable[[], None]] = []
        self._guarded(self._attach, runner, taps, replacements)

    def _guarded(self, probe: Callable[..., None], *args: Any) -> None:
        try:
            probe(*args)
        except Exception as error:
            self._index["problem"] = self._index["problem"] or f"a probe failed with {type(error).__name__}: {error}"

    def _attach(self, runner: Any, taps: list[dict[str, Any]], replacements: str | None) -> None:
        model = runner.get_model()
        self._undo.append(watch_steps(runner, partial(self._guarded, self._begin_step)))
        self._undo.append(wrap(model, "compute_logits", self._compute_logits))
        if replacements:
            from safetensors.torch import load_file

            self._replacements = load_file(replacements)
            self._replacement_rows = {tuple(key): at for at, key in enumerate(self._replacements["rows"].tolist())}
        if taps:
            self._undo.append(model.register_forward_pre_hook(self._hook(self._note_rows), with_kwargs=True).remove)
        for tap in taps:
            module = model.get_submodule(tap["module"])
            if tap["part"] != "output":
                self._undo.append(module.register_forward_pre_hook(self._hook(partial(self._before, tap))).remove)
            if tap["part"] != "input":
                self._undo.append(module.register_forward_hook(self._hook(partial(self._after, tap))).remove)

    def _hook(self, probe: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: self._guarded(probe, *args) if self._step else None

    def expect(self, requests: dict[str, int]) -> None:
        self._requests = requests

    def _begin_step(self, layout: Callable[[], Layout]) -> None:
        self._step = []
        # vLLM adds a random suffix to the id that it was given.
        self._step = [(self._requests[name.split("-")[0]], start, count) for name, start, count in layout()]
        self._keys = [(request, start + at) for request, start, count in self._step for at in range(count)]
        self._kept = [row for row, (request, _) in enumerate(self._keys) if request in self._recorded]
        self._index["steps"].append(self._step)
        self._awaits_logits = True

    def _note_rows(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        """Notes what the model really got, for the harness to check against the requests."""
        tokens, positions = inputs["input_ids"].tolist(), inputs["positions"].tolist()
        step = len(self._index["steps"]) - 1
        self._index["rows"] += [(self._keys[row][0], positions[row], step, tokens[row]) for row in self._kept]

    def _before(self, tap: dict[str, Any], module: Any, args: tuple[Any, ...]) -> None:
        residual = args[1] if tap["part"] == "stream" and len(args) > 1 else None
        rows = args[tap["piece"] or 0]
        replaced = self._replace(tap["key"], rows)
        if residual is None:
            self._write_kept(tap["key"], rows)
        elif replaced:
            residual[replaced] = 0

    def _after(self, tap: dict[str, Any], module: Any, args: tuple[Any, ...], output: Any) -> None:
        if tap["part"] == "stream":
            if isinstance(output, tuple):  # The norm added the residual itself.
                self._write_kept(tap["key"], output[1])
            return
        rows = output[0] if isinstance(output, tuple) else output
        if tap["piece"] is not None:
            rows = rows.split(getattr(module, "base_layer", module).output_partition_sizes, -1)[tap["piece"]]
        self._replace(tap["key"], rows)
        self._write_kept(tap["key"], rows)

    def _replace(self, key: str, rows: torch.Tensor) -> list[int]:
        if key not in self._replacements:
            return []
        found = [row for row, at in enumerate(self._keys) if at in self._replacement_rows]
        rows[found] = self._replacements[key][[self._replacement_rows[self._keys[row]] for row in found]].to(rows)
        return found

    def _compute_logits(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        logits = original(*args, **options)
        # Later calls in a step are for the prompt's log-probabilities.
        if self._awaits_logits and logits is not None and len(logits) == len(self._step):
            self._guarded(self._take_logits, logits)
        self._awaits_logits = False
        return logits

    def _take_logits(self, logits: torch.Tensor) -> None:
        lasts = [(request, start + count - 1) for request, start, count in self._step]
        indexes = [position + 1 - self._prompt_lengths[request] for request, position in lasts]
        chosen = [row for row, index in enumerate(indexes) if index >= 0]
        if self._index["rank"] == 0:
            self._write("logits", logits if len(chosen) == len(logits) else logits[chosen])
            self._index["logit_rows"] += [lasts[row] for row in chosen]
        if self._forced is None:
            return
        for row in chosen:
            tokens = self._forced[lasts[row][0]]
            # Async scheduling runs one step past a stop, and throws that step's token away.
            if indexes[row] < len(tokens):
                logits[row] = -1e4
                logits[row, tokens[indexes[row]]] = 0

    def _write_kept(self, key: str, rows: torch.Tensor) -> None:
        whole = len(self._kept) == len(self._keys)  # Picking rows takes many times as long as writing them.
        self._write(key, rows[: len(self._keys)] if whole else rows[self._kept])

    def _write(self, key: str, rows: torch.Tensor) -> None:
        if not len(rows):
            return
        taps, rows = self._index["taps"], rows.flatten(1)
        if key not in taps:
            taps[key] = {"file": f"{len(taps)}.bin", "dtype": str(rows.dtype).split(".")[1], "width": rows.shape[-1]}
        data = rows.view(torch.uint8).cpu().numpy().tobytes()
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
        self._guarded(self._flush)
        for undo in reversed(self._undo):
            undo()
        for key, count in self._counts.items():
            if count != len(self._index["logit_rows" if key == "logits" else "rows"]):
                del self._index["taps"][key]
        (self._folder / "index.json").write_text(json.dumps(self._index))
