"""A model that vLLM has loaded. Translates between transformers' names and vLLM's."""

import contextlib
import json
import sys
from typing import Any

from llm_parity.engines.protocol import Deployment, EngineFailure, ProbeFailure, TraceRequest, Vocabulary
from llm_parity.engines.vllm.worker_process import WorkerProcess
from llm_parity.records.case import Workload
from llm_parity.records.internals import Internals, RotaryProbe, WeightProbe
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import OPERANDS, Completion, Habits, Tap, TextQuery, TextReply, Trace, ranks_in
from llm_parity.system import cache

# vLLM joins these projections into one.
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class LoadedVllm:
    habits = Habits(runs_past_eos=True)

    def __init__(self, worker: WorkerProcess, identity: EngineIdentity, deployment: Deployment) -> None:
        self._worker, self._family = worker, deployment.model.family
        self.identity, self.timeout = identity, deployment.timeout
        self.notes: list[str] = []
        self._open = True

    @property
    def is_open(self) -> bool:
        return self._open and self._worker.alive

    def _call(self, name: str, doing: str, **arguments: Any) -> Any:
        try:
            return self._worker.call(name, doing, "crashed", self.timeout, **arguments)
        except EngineFailure:
            self._open = False
            raise

    def _tap(self, tap: Tap) -> dict[str, Any]:
        assert self._family is not None
        if tap.part in OPERANDS:
            return {"key": tap.key, "module": f"{tap.module}.attn", "part": "input", "piece": OPERANDS.index(tap.part)}
        parent, _, leaf = self._family.file_name(tap.module).rpartition(".")
        joined = next((name for name, parts in _JOINED.items() if leaf in parts), None)
        piece = _JOINED[joined].index(leaf) if joined else None
        return {"key": tap.key, "module": f"{parent}.{joined or leaf}", "part": tap.part, "piece": piece}

    def generate(self, workload: Workload, probes: TraceRequest, vocabulary: Vocabulary) -> Trace:
        recording = {
            "folder": str(probes.folder),
            "taps": [self._tap(tap) for tap in probes.taps],
            "recorded": probes.requests,
            "forced": probes.forced_tokens,
            "prompt_lengths": [len(request.token_ids) for request in workload.requests],
            "replacements": probes.replacements and str(probes.replacements),
        }
        replies = self._call("generate", "generating", workload=workload.model_dump(), recording=recording)
        completions = [Completion(**{**reply, "top": [dict(step) for step in reply["top"]]}) for reply in replies]
        return Trace(completions, ranks_in(probes.folder))

    def internals(self, positions: list[int]) -> Internals:
        from safetensors.torch import load

        weights, rotary = [], []
        with cache.scratch() as folder:
            problems = self._call("internals", "probing its weights", folder=str(folder), positions=positions)
            indexes = sorted(folder.glob("internals*.json"))
            if any(problems) or not indexes:
                raise ProbeFailure(next(filter(None, problems), "it wrote nothing"))
            for path in indexes:
                index, tensors = json.loads(path.read_text()), load(path.with_suffix(".safetensors").read_bytes())
                weights += [self._weight(item, index["rank"], tensors) for item in index["weights"]]
                for name in index["rotary"] if index["rank"] == 0 else ():
                    before, after = tensors[f"{name}:before"], tensors[f"{name}:after"]
                    rotary.append(RotaryProbe(name, tensors["positions"], before, after))
        return Internals(weights, rotary)

    def _weight(self, item: dict[str, Any], rank: int, tensors: dict[str, Any]) -> WeightProbe:
        parent, _, leaf = item["module"].rpartition(".")
        whole = f"{item['module']}.{item['parameter']}"
        name = f"{parent}.{_JOINED[leaf][item['piece']]}.{item['parameter']}" if leaf in _JOINED else whole
        return WeightProbe(
            name,
            rank,
            tensors[item["key"]],
            rows=tuple(item["rows"]),
            columns=item["columns"] and tuple(item["columns"]),
            probe=tensors.get(item["probe"]),
            fused=(whole, item["offset"]),
        )

    def text(self, query: TextQuery) -> TextReply:
        reply = self._call("text", "tokenising", **vars(query))
        return TextReply(**{**reply, "stop_tokens": frozenset(reply["stop_tokens"])})

    def close(self) -> None:
        if self.is_open and not isinstance(sys.exception(), KeyboardInterrupt):
            with contextlib.suppress(EngineFailure):
                if not self._worker.call("unload", "shutting down", "crashed", 30)["reusable"]:
                    self._worker.stop()
        elif self._open:
            self._worker.stop()
        self._open = False
