"""Records one rank's rows to disk as the engine runs, and replaces those that it is told to."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypedDict

import torch
from safetensors.torch import load_file

from .host import FinishedStep, HasTower, Host, ReadInputs, ReadRows, ReadStep, Undo
from .messages import StartRecording
from .taps import Sink, attach
from .tower import TowerRecorder

_MOST_UNWRITTEN_BYTES = 2**24
_Row = tuple[int, int]
"""A request's index, and a position in it."""
_OF_ANOTHER_CLIENT = -1


class _TapFile(TypedDict):
    file: str
    dtype: str
    width: int
    may_be_partial: bool


@dataclass
class _Index:
    """The content of index.json, which the harness's `RankTrace` reads and describes."""

    rank: int
    taps: dict[str, _TapFile] = field(default_factory=dict)
    rows: list[tuple[int, int, int, int]] = field(default_factory=list)
    logit_rows: list[_Row] = field(default_factory=list)
    logit_steps: list[int] = field(default_factory=list)
    steps: list[list[tuple[int, int, int]]] = field(default_factory=list)


class Recorder(Sink):
    def __init__(self, host: Host, call: StartRecording) -> None:
        super().__init__()
        self.request_indexes: dict[str, int] = {}
        self._call, self._index = call, _Index(host.rank)
        self._folder = Path(call.folder) / f"rank{host.rank}"
        self._folder.mkdir(parents=True)
        self._recorded_requests = set(range(len(call.prompt_lengths)) if call.requests is None else call.requests)
        self._without_logits = set(call.without_logits)
        self._partial_keys = {tap.key for tap in call.taps if tap.may_be_partial}
        self._step_rows: list[_Row] = []
        self._step_logit_rows: list[_Row] = []
        self._kept_places: list[int] = []
        self._rows_written: Counter[str] = Counter()
        self._unwritten: dict[str, list[bytes]] = defaultdict(list)
        self._unwritten_bytes = 0
        self._replacements: dict[str, torch.Tensor] = {}
        self._replacement_places: dict[tuple[int, ...], int] = {}
        self._undo: list[Undo] = []
        self._tower: TowerRecorder | None = None
        self.guarded(self._attach, host)

    def _attach(self, host: Host) -> None:
        self._undo.append(host.watch_steps(partial(self.guarded, self._begin_step)))
        self._undo.append(host.watch_logits(self.hook(self._take_logits)))
        if self._call.tower is not None and host.rank == 0 and isinstance(host, HasTower):
            modules = {name: host.model.get_submodule(module) for name, module in self._call.tower.items()}
            self._tower = TowerRecorder(self._folder.with_name("tower"), modules, self._index_of)
            self._undo += [*self._tower.attach(), *host.watch_tower(self._tower)]
        if self._call.replacements:
            self._replacements = load_file(self._call.replacements)
            rows = self._replacements["rows"].tolist()
            self._replacement_places = {tuple(row): place for place, row in enumerate(rows)}
        taps = self._call.taps
        if any(tap.is_read_after_step for tap in taps):
            readers = {tap.key: host.reader(host.model.get_submodule(tap.module), tap.part) for tap in taps}
            self._undo.append(host.watch_step_ends(partial(self.guarded, self._end_step, readers)))
        elif taps:
            self._undo.append(host.watch_inputs(self.hook(self._note_inputs)))
            for tap in taps:
                self._undo += attach(host, tap, self)

    def _index_of(self, request_id: str) -> int:
        """vLLM adds a prefix and a random suffix to the id that it is given."""
        known = (self.request_indexes[part] for part in request_id.split("-") if part in self.request_indexes)
        return next(known, _OF_ANOTHER_CLIENT)

    def _begin_step(self, read_step: ReadStep) -> None:
        self.row_count = 0
        self._step_rows, self._step_logit_rows, step = [], [], []
        for span in read_step():
            request = self._index_of(span.request_id)
            rows = [(request, span.first_position + offset) for offset in range(span.rows)]
            self._step_rows += rows
            self._step_logit_rows += rows[-1 - span.speculative_rows :]
            if request != _OF_ANOTHER_CLIENT:
                step.append((request, span.first_position, span.rows))
        self._kept_places = [
            place for place, (request, _) in enumerate(self._step_rows) if request in self._recorded_requests
        ]
        if step:
            self._index.steps.append(step)
            self.row_count = len(self._step_rows)

    def _end_step(self, readers: dict[str, ReadRows], read_step: Callable[[], FinishedStep]) -> None:
        if self._kept_places:
            step = read_step()
            self._note_inputs(lambda: (step.tokens.tolist(), step.positions.tolist()))
            for key, read in readers.items():
                self._write(key, read(step, self._kept_places))
        self._kept_places = []

    def _note_inputs(self, read_inputs: ReadInputs) -> None:
        """Note what the model really got, for the harness to check against the requests."""
        tokens, positions = read_inputs()
        step = len(self._index.steps) - 1
        for place in self._kept_places:
            request, planned = self._step_rows[place]
            # With M-RoPE an image's tokens share positions. Those have a tap of their own.
            position = planned if request in self._call.with_images else positions[place]
            self._index.rows.append((request, position, step, tokens[place]))

    def replace(self, key: str, rows: torch.Tensor) -> list[int]:
        if key not in self._replacements:
            return []
        places = [place for place, row in enumerate(self._step_rows) if row in self._replacement_places]
        new_rows = self._replacements[key][[self._replacement_places[self._step_rows[place]] for place in places]]
        is_left_to_first_rank = key in self._partial_keys and self._index.rank > 0
        rows[places] = 0 if is_left_to_first_rank else new_rows.to(rows).view(-1, *rows.shape[1:])
        return places

    def _take_logits(self, logits: torch.Tensor) -> None:
        # What follows in this step is for the prompt's log-probabilities, or a draft model's, which may share modules.
        self.row_count, rows = 0, self._step_logit_rows
        if len(logits) != len(rows):
            return
        token_indexes = {
            place: position + 1 - self._call.prompt_lengths[request]
            for place, (request, position) in enumerate(rows)
            if request != _OF_ANOTHER_CLIENT
        }
        sampled = [place for place, index in token_indexes.items() if index >= 0]
        if self._index.rank == 0:
            kept = [place for place in sampled if rows[place][0] not in self._without_logits]
            self._write("logits", logits if len(kept) == len(logits) else logits[kept])
            self._index.logit_rows += [rows[place] for place in kept]
            self._index.logit_steps += [len(self._index.steps) - 1] * len(kept)
        if self._call.forced_tokens is None:
            return
        for place in sampled:
            tokens = self._call.forced_tokens[rows[place][0]]
            # Async scheduling runs one step past a stop, and throws that step's token away.
            if token_indexes[place] < len(tokens):
                logits[place] = -1e4
                logits[place, tokens[token_indexes[place]]] = 0

    def note(self, key: str, rows: torch.Tensor) -> None:
        count = len(self._step_rows)
        # Picking rows takes many times as long as writing them.
        self._write(key, rows[:count] if len(self._kept_places) == count else rows[self._kept_places])

    def _write(self, key: str, rows: torch.Tensor) -> None:
        if not len(rows):
            return
        taps, rows = self._index.taps, rows.flatten(1)
        if key not in taps:
            dtype, may_be_partial = str(rows.dtype).split(".")[1], key in self._partial_keys
            taps[key] = _TapFile(
                file=f"{len(taps)}.bin", dtype=dtype, width=rows.shape[-1], may_be_partial=may_be_partial
            )
        data = rows.contiguous().view(torch.uint8).cpu().numpy().tobytes()
        self._unwritten[taps[key]["file"]].append(data)
        self._unwritten_bytes += len(data)
        self._rows_written[key] += len(rows)
        if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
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
        if self._tower:
            self._tower.finish()
        for key, count in self._rows_written.items():
            if count != len(self._index.logit_rows if key == "logits" else self._index.rows):
                del self._index.taps[key]
        (self._folder / "index.json").write_text(json.dumps({**vars(self._index), "problem": self.problem}))
