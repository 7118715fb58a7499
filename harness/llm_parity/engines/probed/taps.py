"""The taps of a model that a worker has loaded. They have transformers' names here, and the engine's own there."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from llm_parity.engines.probed import cache_points, tap_points
from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.kernels import kernels_in
from llm_parity.engines.protocol import PairingResult, ProbeFailure, TraceRequest
from llm_parity.records.trace import POSITIONS, TOKEN_TYPES, Tap
from llm_parity.records.workload import Workload
from llm_parity.worker.parity_worker.probes.messages import Rotate, StartRecording, Survey, TapPoint


class ProbedTaps:
    def __init__(self, connection: Connection, why_streams_differ: str | None, is_compiled: bool) -> None:
        self._connection, self._is_compiled = connection, is_compiled
        self._result = PairingResult(why_not=why_streams_differ) if why_streams_differ else None
        self._points: dict[Tap, TapPoint] = {}
        self.rotary_probes: dict[str, Rotate] = {}
        """By attention block, for the rotary embeddings that the survey saw called."""
        self.current_recording: StartRecording | None = None
        """It goes to the worker with the requests, so that no hook outlasts them."""

    def pair_modules(self) -> PairingResult:
        if self._result is None and self._connection.deployment.model.task != "generate":
            self._result = self._survey_stages()
        if self._result is None:
            result = self._find_cache() if self._is_compiled else self._survey()
            self._result = replace(result, tower=tuple(tap_points.stages(self._connection.pairing)))
        return self._result

    def _survey_stages(self) -> PairingResult:
        """For a model that does not generate: the stages that give a row for each token."""
        if self._is_compiled:
            return PairingResult(why_not="a compiled encoder has no KV cache through which its layers show")
        modules = tap_points.stages(self._connection.pairing)
        points = {Tap(name): TapPoint(Tap(name).key, module, "output") for name, module in modules.items()}
        calls = self._connection.probe(Survey(list(points.values())), "pooling")[0]
        reached = {key for key, call in calls.items() if call.count == 1 and call.width}
        self._points = {tap: point for tap, point in points.items() if tap.key in reached}
        if not self._points:
            raise ProbeFailure("the engine's layers are built otherwise than transformers', and do not pair")
        return PairingResult(list(self._points), modules, truncating_blocks=None)

    def _find_cache(self) -> PairingResult:
        self._points, why_not = cache_points.readable(self._connection)
        return PairingResult(list(self._points), why_not=why_not, truncating_blocks=None, from_cache=not why_not)

    def _survey(self) -> PairingResult:
        pairing = self._connection.pairing
        candidates, rotaries = self._projection_points() | tap_points.candidates(pairing), tap_points.rotaries(pairing)
        calls = self._connection.probe(Survey([*candidates.values(), *rotaries.values()]), "generating")[0]
        for block, point in rotaries.items():
            if call := calls.pop(point.key, None):  # A layer may have a rotary embedding that it does not use.
                self.rotary_probes[block] = Rotate(point.module, call.heads)
        self._points = tap_points.chosen(pairing, candidates, calls)
        layout = pairing.layout
        paired_layers = {layout.layer_of(tap.module) for tap in self._points if tap.part == "stream"}
        if not paired_layers - {None}:
            raise ProbeFailure("the engine's layers are built otherwise than transformers', and do not pair")
        return PairingResult(
            list(self._points),
            {tap.module: point.module for tap, point in self._points.items() if tap.part == "output"},
            has_rotary=bool(self.rotary_probes),
            unpaired_layers=[layout.layer(layer) for layer in range(layout.depth) if layer not in paired_layers],
            uncalled_blocks=tap_points.uncalled_blocks(pairing, candidates, calls),
            truncating_blocks=tap_points.truncating_blocks(pairing, self._points, calls),
        )

    def _projection_points(self) -> dict[Tap, TapPoint]:
        """Return taps on the quantised projections.

        Over several ranks each has a shard of a projection, so they are replayed with their blocks.
        """
        deployment, pairing = self._connection.deployment, self._connection.pairing
        if not deployment.has_own_kernels or deployment.config.ranks > 1:
            return {}
        quantised = [name for kernel in kernels_in(pairing).values() for name in kernel.tensors]
        return tap_points.of_projections(pairing, quantised)

    @contextlib.contextmanager
    def recording(self, workload: Workload, request: TraceRequest) -> Iterator[None]:
        if request.taps:
            self.pair_modules()
        points = [
            self._points.get(tap) or tap_points.inner_point(self._connection.pairing, tap) for tap in request.taps
        ]
        if request.taps and not self._is_compiled:
            arguments = [POSITIONS] if workload.with_images else [TOKEN_TYPES] if workload.pooling else []
            points += [TapPoint(tap.key, "", tap.part) for tap in arguments]
        stages = tap_points.stages(self._connection.pairing) if request.tower else {}
        self.current_recording = StartRecording(
            folder=str(request.folder),
            taps=list(dict.fromkeys(filter(None, points))),  # One that the engine does not have gets no rows.
            requests=request.requests,
            without_logits=request.without_logits,
            forced_tokens=request.forced_tokens,
            replacements=str(request.replacements) if request.replacements else None,
            prompt_lengths=[len(planned.token_ids) for planned in workload.requests] or workload.lengths,
            with_images=workload.with_images,
            tower=None if request.tower is None else {name: stages[name] for name in request.tower},
        )
        try:
            yield
        finally:
            self.current_recording = None
