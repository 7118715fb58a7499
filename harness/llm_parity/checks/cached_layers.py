"""Layers of a compiled engine. A fault stays in the stream from its layer on, so only the first is named."""

import numpy as np

from llm_parity.checks.block_scores import Phase, Scored, score_blocks
from llm_parity.checks.layers import finding_of, metrics_of
from llm_parity.checks.limits import Limits
from llm_parity.checks.result import CheckResult, percent
from llm_parity.records.finding import Finding, error, listing
from llm_parity.records.measurements import Measurements
from llm_parity.records.symptoms import in_requests

_LEAST_EXPLAINED = 0.5


def check_cached_layers(measured: Measurements, limits: Limits) -> CheckResult:
    scored = score_blocks(measured.blocks, limits)
    faulty = [item for item in scored if item.is_faulty]
    if not faulty:
        return CheckResult("layers", [], metrics_of(scored))
    finding = _first_finding(faulty[0], scored)
    requests = {request for item in faulty for request in item.faulty_requests}
    symptom = in_requests("layers", finding.code, requests, finding.where)
    return CheckResult("layers", [finding], metrics_of(scored), symptoms=[symptom])


def _first_finding(first: Scored, scored: list[Scored]) -> Finding:
    if first.block.kind == "embedding":
        text = "the keys and values that it caches are wrong, so the fault is in the embedding or in its first norm."
        return error("layers", "layer-error", text, first.block.name)
    if first.block.kind != "layer" and not first.block.step:
        return finding_of(first)
    stream = next(item for item in scored if item is first or first.block.step in item.block.spans)
    gains = [(item, phase) for item in scored if item.block.step in stream.block.spans for phase in _wrong_gains(item)]
    if gains:
        item, phase = max(gains, key=lambda gain: gain[1].gain_score / gain[1].gain_limit)
        if not stream.is_faulty or _explains(item, phase, stream):
            return _gain_finding(item, phase)
    finding = finding_of(stream)
    layers = {item.block.name: None for item in scored if item.block.step in stream.block.spans}
    if len(layers) < 2:
        return finding
    return finding.but(message=f"{finding.message} The KV cache shows {listing(layers, 4)} only together.")


def _wrong_gains(item: Scored) -> list[Phase]:
    return item.scaled or [phase for phase in item.faulty_groups if phase.has_gain]


def _explains(item: Scored, phase: Phase, stream: Scored) -> bool:
    """Return whether a block of that size would make most of the stream's error."""
    effect = abs(phase.gain) / float(np.median(item.block.floor))
    score = max(part.score for part in (*stream.phases, *stream.faulty_groups))
    return effect**2 >= _LEAST_EXPLAINED * (score**2 - 1)


def _gain_finding(item: Scored, phase: Phase) -> Finding:
    block = str(item.block.step).removeprefix(f"{item.block.name}.")
    size = f"{percent(abs(phase.gain))} too {'large' if phase.gain > 0 else 'small'}"
    text = f"what it adds is wrong, as if the output of {block} were {size}"
    text += " in decode steps only" if {wrong.name for wrong in _wrong_gains(item)} == {"decode"} else ""
    text += " in prefill steps only" if item.scaled == [phase] != item.phases and phase.name == "prefill" else ""
    if not item.scaled and len(item.faulty_requests) < len(np.unique(item.block.rows.request)):
        text += f"; it shows in request{'s' * (len(item.faulty_requests) > 1)} {listing(item.faulty_requests, 8)}"
    return error("layers", "layer-error", f"{text}.", item.block.name)
