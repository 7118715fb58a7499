"""Runs a prepared case on a loaded engine, and has the reference measure what it did."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from llm_parity.engines.protocol import LoadedEngine, TraceRequest
from llm_parity.records.case import Workload
from llm_parity.records.measurements import Measurements, Position
from llm_parity.records.trace import Internals, Tap, TextReply, Trace
from llm_parity.reference.comparing.measure import measure
from llm_parity.reference.comparing.replay import taps_for
from llm_parity.reference.models.reference import Reference
from llm_parity.runner.planning.prepare import Prepared
from llm_parity.runner.planning.scope import Scope
from llm_parity.system import cache
from llm_parity.system.progress import Say

MOST_TRACE_BYTES = 32 * 2**30
_ROTARY_POSITIONS = 64
_last: dict[str, Measurements] = {}


@dataclass(frozen=True)
class Observation:
    workload: Workload
    trace: Trace
    measured: Measurements
    reply: TextReply | None
    no_layers: str | None
    """Why they were not probed."""


def why_no_layers(prepared: Prepared, reference: Reference) -> str | None:
    if not prepared.traits.probes:
        return "a server's API does not show layers or weights"
    if not reference.has_layers:
        return (
            f"layers are not known for this architecture ({prepared.sources.original.config['model_type']}) or adapter"
        )
    if prepared.intent.unmodelled:
        return f"the harness has no model of the arithmetic of {prepared.intent.unmodelled}"
    return None


def taps_of(prepared: Prepared) -> list[Tap]:
    model = prepared.intent.truth.model
    assert model.family is not None
    return taps_for(model.family, model.config.get("num_hidden_layers") or model.config["n_layer"])


def observe(
    prepared: Prepared,
    served: LoadedEngine,
    reference: Reference,
    unquantised: Reference | None,
    folder: Path,
    scope: Scope,
    say: Say,
) -> Observation:
    workload, no_layers = prepared.workload, why_no_layers(prepared, reference)
    wants_internals = not no_layers and scope.weights
    if not no_layers and prepared.deployment().compiled:
        no_layers = "layer probes need eager mode"
    taps = taps_of(prepared) if scope.layers and not no_layers else []
    say(f"Generating for {len(workload.requests)} requests")
    probes = TraceRequest(folder, taps, _requests_that_fit(prepared, len(taps), folder))
    trace = served.generate(workload, probes, prepared.tokenizer)
    reply = served.text(prepared.text_query) if scope.text else None
    internals = None
    if wants_internals:
        longest = max(
            len(r.token_ids) + len(c.token_ids) for r, c in zip(workload.requests, trace.completions, strict=True)
        )
        positions = np.unique(np.linspace(0, max(longest - 2, 0), _ROTARY_POSITIONS).astype(int)).tolist()
        internals = served.internals(folder, positions)
        if internals and not prepared.intent.weights_comparable:
            internals = Internals([], internals.rotary)
    workload = _as_the_engine_read_it(workload, trace)
    # Formats with equal weights give equal traces, and then the reference's work is done already.
    adapters = [adapter and adapter.fingerprint for adapter in prepared.intent.adapters]
    key = cache.digest(reference.spec.key, adapters, workload, trace.completions, scope, _content(folder))
    if key not in _last:
        say("Replaying on the reference")
        cost = unquantised if scope.explain else None
        measured = measure(reference, workload, trace, taps, internals, cost, lens=scope.explain)
        measured.positions = _unambiguous(measured.positions, trace, prepared)
        forget()
        _last[key] = measured
    return Observation(workload, trace, _last[key], reply, no_layers)


def forget() -> None:
    _last.clear()


def _content(folder: Path) -> list[str]:
    digests = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return digests


def _requests_that_fit(prepared: Prepared, taps: int, folder: Path) -> list[int]:
    """Traces are bounded: past the bound, requests get every check but block replay."""
    model = prepared.intent.truth.model
    width = (model.config.get("hidden_size") or model.config.get("n_embd") or 0) * prepared.case.ranks
    row_bytes = taps * width * (4 if prepared.case.dtype == "float32" else 2)
    room, chosen = min(MOST_TRACE_BYTES, shutil.disk_usage(folder).free // 2), []
    for index, request in enumerate(prepared.workload.requests):
        if (size := row_bytes * (len(request.token_ids) + request.max_tokens)) <= room:
            room -= size
            chosen.append(index)
    return chosen


def _as_the_engine_read_it(workload: Workload, trace: Trace) -> Workload:
    """The numbers are compared on the tokens that the engine had. The text check says if those are the wrong ones."""
    pairs = zip(workload.requests, trace.completions, strict=True)
    return workload.but(requests=tuple(r.but(token_ids=tuple(c.prompt_ids)) if c.prompt_ids else r for r, c in pairs))


def _unambiguous(positions: list[Position], trace: Trace, prepared: Prepared) -> list[Position]:
    """With text alone, the engine may have split it into other tokens than we did. From there on, nothing is known."""
    kept, lost, decode = [], set(), prepared.tokenizer.decode_after
    for position in positions:
        completion = trace.completions[position.request]
        if completion.ids_from_text and not completion.top and position.request not in lost:
            before = [*prepared.workload.requests[position.request].token_ids, *completion.token_ids[: position.index]]
            rest = decode(before, completion.token_ids[position.index :])
            likelier = [decode(before, [t], True) for t, value in position.truth_top if value > position.truth_logprob]
            if position.draw or any(
                rest.startswith(text) or text.startswith(rest) or "\ufffd" in text for text in likelier
            ):
                lost.add(position.request)
        if position.request not in lost:
            kept.append(position)
    return kept
