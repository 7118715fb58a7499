"""A model that vLLM has loaded. Translates between transformers' names and vLLM's."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from llm_parity.engines.protocol import Deployment, EngineFailure, TraceRequest, Vocabulary
from llm_parity.engines.vllm.worker_process import WorkerProcess
from llm_parity.records.case import Workload
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import (
    OPERANDS,
    Completion,
    Internals,
    RankTrace,
    RotaryProbe,
    Tap,
    TextQuery,
    TextReply,
    Trace,
    WeightProbe,
)

# vLLM joins these projections into one.
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class LoadedVllm:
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
        ranks = [RankTrace(path.parent) for path in probes.folder.glob("rank*/index.json")]
        return Trace(completions, sorted(ranks, key=lambda rank: rank.rank))

    def internals(self, folder: Path, positions: list[int]) -> Internals | None:
        from safetensors.torch import load_file

        problems = self._call("internals", "probing its weights", folder=str(folder), positions=positions)
        indexes = sorted(folder.glob("internals*.json"))
        if any(problems) or not indexes or self._family is None:
            return None
        weights, rotary = [], []
        for path in indexes:
            index, tensors = json.loads(path.read_text()), load_file(path.with_suffix(".safetensors"))
            weights += [self._weight(item, index["rank"], tensors) for item in index["weights"]]
            if index["rank"] == 0:
                at = tensors["positions"]
                rotary = [RotaryProbe(n, at, tensors[f"{n}:before"], tensors[f"{n}:after"]) for n in index["rotary"]]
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
