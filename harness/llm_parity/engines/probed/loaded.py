"""A model that a worker has loaded. It is spoken of by transformers' names here, and by the engine's own there."""

import contextlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from llm_parity.engines.probed import auditing, exceptions, tapping
from llm_parity.engines.probed.auditing import Question
from llm_parity.engines.probed.kernels import kernels_in
from llm_parity.engines.probed.pairing import Pairing, Tree, tensors_to_pair
from llm_parity.engines.probed.tapping import Point, Seen
from llm_parity.engines.protocol import (
    Audit,
    ChosenKernel,
    Deployment,
    EngineFailure,
    LoadedEngine,
    PairingResult,
    ProbeFailure,
    TraceRequest,
    Vocabulary,
)
from llm_parity.records.finding import Verdict
from llm_parity.records.internals import Internals
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import ApiBehaviour, Generated, Reload, Tap, TextQuery, TextReply
from llm_parity.records.workload import Workload
from llm_parity.system import cache


class Worker(Protocol):
    alive: bool

    def call(self, name: str, doing: str, on_failure: Verdict, timeout: float, **arguments: Any) -> Any: ...
    def stop(self) -> None: ...


class ProbedModel:
    behaviour = ApiBehaviour(runs_past_eos=True)
    context: int | None = None

    def __init__(self, worker: Worker, identity: EngineIdentity, deployment: Deployment, picked: int = 0) -> None:
        """Of each matrix, `picked` columns are read value by value."""
        self._worker, self._deployment, self._picked = worker, deployment, picked
        self.reload: Reload | None = None
        self.identity, self.timeout = identity, deployment.timeout
        self.notes: list[str] = []
        self._open = True
        self._recording: TraceRequest | None = None
        self._fit: PairingResult | None = None
        self._points: dict[Tap, Point] = {}
        self._rotaries: list[Question] = []

    @property
    def is_open(self) -> bool:
        return self._open and self._worker.alive

    def _call(self, name: str, doing: str, **arguments: Any) -> Any:
        try:
            return self._worker.call(name, doing, "crashed", self.timeout, **arguments)
        except EngineFailure:
            self._open = False
            raise

    @cached_property
    def _pairing(self) -> Pairing:
        layout = self._deployment.model.layout
        if layout is None:
            raise ProbeFailure("transformers cannot build the model that the engine got")
        tree = self._call("tree", "naming its modules", tensors=tensors_to_pair(layout))
        if "problem" in tree:
            raise ProbeFailure(tree["problem"])
        return Pairing(layout, Tree(**tree))

    def kernels(self) -> list[ChosenKernel]:
        return self._kernels

    @cached_property
    def _kernels(self) -> list[ChosenKernel]:
        declared, audit = kernels_in(self._pairing), Audit(Internals([], []))
        matrices = [question for question in auditing.about_weights(self._pairing) if question.kind == "matrix"]
        if asked := [replace(question, kind="sample") for question in matrices if question.module in declared]:
            self._ask(audit, asked, [0], None)
        samples = defaultdict(list)
        for probe in (probe for probe in audit.internals.weights if probe.rank == 0):
            samples[self._pairing.places[probe.tensor].module].append(probe)
        return [ChosenKernel(kernel, samples[module]) for module, kernel in declared.items()]

    def _projection_points(self) -> dict[Tap, Point]:
        """Over several ranks each has a share of a projection, so they are replayed with their blocks."""
        deployment = self._deployment
        if not deployment.has_own_kernels or deployment.config.ranks > 1:
            return {}
        return tapping.of_projections(
            self._pairing, [name for kernel in kernels_in(self._pairing).values() for name in kernel.tensors]
        )

    def pair_modules(self) -> PairingResult:
        self._fit = self._fit or self._survey()
        return self._fit

    def _survey(self) -> PairingResult:
        deployment, pairing = self._deployment, self._pairing
        if self.identity.name == "vllm" and (
            why := exceptions.why_streams_differ(deployment.model.config, deployment.dtype)
        ):
            return PairingResult(why_not=why)
        points, rotaries = self._projection_points() | tapping.candidates(pairing), auditing.rotaries(pairing)
        # A layer may have a rotary embedding that it does not use.
        calls = {Tap(block, "input"): Point(module, "input") for block, module in rotaries.items()}
        taps = [point.for_worker(tap) for tap, point in (points | calls).items()]
        reply = self._call("survey", "generating", taps=taps)
        if reply["problem"]:
            raise ProbeFailure(reply["problem"])
        seen = {key: Seen(**one) for key, one in reply["seen"].items()}
        self._rotaries = [
            Question("rotary", point.module, {tap.module: 0}, {"heads": call.heads})
            for tap, point in calls.items()
            if (call := seen.pop(tap.key, None))
        ]
        self._points = tapping.chosen(pairing, points, seen)
        layout = pairing.layout
        begun = {layout.layer_of(tap.module) for tap in self._points if tap.part == "stream"}
        if not begun - {None}:
            raise ProbeFailure("the engine's layers are built otherwise than transformers', and do not pair")
        return PairingResult(
            list(self._points),
            {tap.module: point.module for tap, point in self._points.items() if tap.part == "output"},
            has_rotary=bool(self._rotaries),
            unpaired_layers=[layout.layer(layer) for layer in range(layout.depth) if layer not in begun],
            uncalled_blocks=tapping.uncalled_blocks(pairing, points, seen),
            truncating_blocks=tapping.truncating_blocks(pairing, self._points, seen),
        )

    def _for_worker(self, taps: list[Tap]) -> list[dict[str, Any]]:
        """One that the engine does not have is left out, and so gets no rows."""
        if taps:
            self.pair_modules()
        points = {tap: self._points.get(tap) or tapping.inner_point(self._pairing, tap) for tap in taps}
        return [point.for_worker(tap) for tap, point in points.items() if point]

    def as_engine(self) -> LoadedEngine:
        return LoadedEngine(self, self, self)

    @contextlib.contextmanager
    def recording(self, workload: Workload, request: TraceRequest) -> Iterator[None]:
        self._recording = request
        try:
            yield
        finally:
            self._recording = None

    def generate(self, workload: Workload, vocabulary: Vocabulary | None) -> list[Generated]:
        if self._recording:
            return self._generate(workload, self._recording)
        with cache.scratch() as folder:
            return self._generate(workload, TraceRequest.of_nothing(folder, workload))

    def _generate(self, workload: Workload, probes: TraceRequest) -> list[Generated]:
        recording = {
            "folder": str(probes.folder),
            "taps": self._for_worker(probes.taps),
            "recorded": probes.requests,
            "without_logits": probes.without_logits,
            "forced": probes.forced_tokens,
            "prompt_lengths": [len(request.token_ids) for request in workload.requests],
            "replacements": probes.replacements and str(probes.replacements),
        }
        replies = self._call("generate", "generating", workload=workload.model_dump(), recording=recording)
        return [Generated(**{**reply, "top": [dict(step) for step in reply["top"]]}) for reply in replies]

    def internals(self, positions: list[int]) -> Audit:
        pairing, weights = self._pairing, list(auditing.about_weights(self._pairing))
        audit, asked = Audit(Internals([], []), *auditing.not_asked(pairing, weights)), weights
        if self._picked:
            asked = [
                *(question.with_picked(self._picked) for question in weights),
                *auditing.about_expert_values(pairing),
            ]
        self._ask(audit, asked + self._rotaries, positions, adapter=None)
        matrices = [replace(one, exact=min(self._picked, 1)) for one in weights if one.kind == "matrix"]
        for adapter in range(len(self._deployment.adapters)):
            self._ask(audit, matrices, positions, adapter)
        return replace(audit, unreadable=auditing.tensors_of(pairing.layout, audit.unreadable))

    def serve_then_reload(self, workload: Workload) -> None:
        """Serving first fills whatever the engine caches or packs at first use."""
        self.generate(workload, None)
        before = self._weight_marks()
        self._call("reload", "reloading its weights", folder=str(self._deployment.model.folder))
        after = self._weight_marks()
        used, stored = (
            {name for name in old if old[name] == new.get(name)} for old, new in zip(before, after, strict=True)
        )
        unpacked = (used & after[1].keys()) - stored
        self.reload = Reload(len(after[0]) - len(used), tuple(sorted(used)), tuple(sorted(unpacked)))

    def _weight_marks(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """By tensor: how the engine's kernel answers a probe, and how the parameter itself does."""
        used, stored = Audit(Internals([], [])), Audit(Internals([], []))
        with contextlib.suppress(ProbeFailure):  # The audit fails in the same way, and says so.
            questions = list(auditing.about_weights(self._pairing))
            self._ask(used, questions, [0], None)
            self._ask(
                stored, [replace(q, details={"stored": True}) for q in questions if q.kind == "matrix"], [0], None
            )
        return auditing.marks_of(used.internals), auditing.marks_of(stored.internals)

    def _ask(self, audit: Audit, questions: list[Question], positions: list[int], adapter: int | None) -> None:
        from safetensors.torch import load

        with cache.scratch() as folder:
            asked = {"questions": [question.for_worker() for question in questions], "positions": positions}
            asked["ranks"] = self._deployment.config.ranks
            replies = self._call("internals", "probing its weights", folder=str(folder), adapter=adapter, **asked)
            problems, indexes = [reply["problem"] for reply in replies if reply], sorted(folder.glob("internals*.json"))
            if problems or not indexes:
                raise ProbeFailure(next(iter(problems), "it wrote nothing"))
            for path in indexes:
                index, tensors = json.loads(path.read_text()), load(path.with_suffix(".safetensors").read_bytes())
                auditing.take_answers(audit, questions, index, tensors, adapter)

    def text(self, query: TextQuery) -> TextReply:
        asked = {"texts": query.texts, "chats": query.whole_chats, "stop_candidates": query.stop_candidates}
        reply = self._call("text", "tokenising", **asked)
        return TextReply(**{**reply, "stop_tokens": frozenset(reply["stop_tokens"])})

    def close(self) -> None:
        if self.is_open and not isinstance(sys.exception(), KeyboardInterrupt):
            with contextlib.suppress(EngineFailure):
                if not self._worker.call("unload", "shutting down", "crashed", 30)["reusable"]:
                    self._worker.stop()
        elif self._open:
            self._worker.stop()
        self._open = False
