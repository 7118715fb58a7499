"""The stored captures of real vLLM on a tiny Llama, and copies of them that a test may damage."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from llm_parity.checkpoints.find import find
from llm_parity.pipeline.judge_folder import CaptureJudge
from llm_parity.pipeline.planning.locating import files_of
from llm_parity.records import capture_folder, internals

SAMPLES = Path(__file__).parent / "samples" / "capture-v1"
MODEL = SAMPLES / "model"
FAULTY_MODULE = "model.layers.1.mlp"
"""In the capture `faulty`, its output is 5% too large."""
_BFLOAT16_NAN = 0x7FC0


class Copy:
    """Its seals are made anew, as if the engine or its probes had given what the test leaves."""

    def __init__(self, folder, name="healthy", samples=SAMPLES):
        self.folder = shutil.copytree(samples / name, folder / name)
        (case,) = capture_folder.read_index(self.folder).cases
        self.capture, self.model = capture_folder.read_case(self.folder, case), samples / "model"
        self.rank = self.capture.folder / "rank0"
        self.index = json.loads((self.rank / "index.json").read_text())

    def seal(self):
        if self.rank.is_dir():
            (self.rank / "index.json").write_text(json.dumps(self.index))
        place = self.capture.folder
        capture_folder.write_case(self.capture.but(files=capture_folder.seals_in(place)), place)
        return capture_folder.read_case(self.folder, place.name)

    def judged(self):
        capture = self.seal()
        files = files_of(capture, [find(str(self.model))], False, str)
        return CaptureJudge(str, device="cpu").judge(capture, files)

    def answer(self, **changes):
        self.capture = self.capture.but(outcome=self.capture.outcome.but(**changes))

    def change_completion(self, request, **changes):
        completions = list(self.capture.outcome.completions)
        completions[request] = replace(completions[request], **changes)
        self.answer(completions=completions)

    def rows_of(self, tap):
        entry = self.index["taps"][tap]
        return np.fromfile(self.rank / entry["file"], np.uint16).reshape(-1, entry["width"])

    def write_rows(self, tap, rows):
        rows.tofile(self.rank / self.index["taps"][tap]["file"])

    def keep_rows(self, kept, logits=False):
        """`kept` is asked about each row's request and position."""
        name = "logit_rows" if logits else "rows"
        chosen = [kept(*row[:2]) for row in self.index[name]]
        for tap in self.index["taps"]:
            if (tap == "logits") == logits:
                self.write_rows(tap, self.rows_of(tap)[chosen])
        self.index[name] = [row for row, is_kept in zip(self.index[name], chosen, strict=True) if is_kept]

    def scale_rows(self, tap, request, by):
        rows = torch.from_numpy(self.rows_of(tap).view(np.int16)).view(torch.bfloat16)
        own = torch.tensor([row[0] == request for row in self.index["logit_rows" if tap == "logits" else "rows"]])
        rows[own] = (rows[own].float() * by).bfloat16()
        self.write_rows(tap, rows.view(torch.int16).numpy())

    def with_requests(self, sources):
        """Make it a batch of these requests, in which any may come many times."""
        for name in ("rows", "logit_rows"):
            stored = self.index[name]
            chosen = [(new, at) for new, old in enumerate(sources) for at, row in enumerate(stored) if row[0] == old]
            for tap in self.index["taps"]:
                if (tap == "logits") == (name == "logit_rows"):
                    self.write_rows(tap, self.rows_of(tap)[[at for _, at in chosen]])
            self.index[name] = [[new, *stored[at][1:]] for new, at in chosen]
        self.index["steps"] = [
            [[new, *rest] for new, old in enumerate(sources) for request, *rest in step if request == old]
            for step in self.index["steps"]
        ]
        workload, outcome = self.capture.workload, self.capture.outcome
        self.capture = self.capture.but(workload=workload.but(requests=[workload.requests[old] for old in sources]))
        plan = outcome.plan.but(replayed=range(len(sources)), rotary=False)  # Its probe is of other lengths.
        self.answer(completions=[outcome.completions[old] for old in sources], plan=plan)

    def put_nan(self, tap, row, column):
        rows = self.rows_of(tap)
        rows[row % len(rows), column % rows.shape[1]] = _BFLOAT16_NAN
        self.write_rows(tap, rows)

    def change_probes(self, change):
        probes = internals.load(self.capture.folder)
        change(probes)
        internals.save(probes, self.capture.folder)

    def change_reference(self, change):
        """The reference reads other values than the engine did, under hashes that hide it."""
        self.model = shutil.copytree(MODEL, self.folder.parent / "model")
        tensors = load_file(self.model / "model.safetensors")
        change(tensors)
        save_file(tensors, self.model / "model.safetensors", {"format": "pt"})
        (recorded,) = self.capture.checkpoints
        self.capture = self.capture.but(checkpoints=(recorded.but(files=find(str(self.model)).hashes),))
