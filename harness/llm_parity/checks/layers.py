"""Layers: errors do not pile up in block replay, so a healthy block scores about 1 and a faulty one stands alone."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from llm_parity.checks.limits import LEAST_FOR_GAIN, MOST_TRUNCATION, Limits, for_sample, is_within
from llm_parity.checks.result import CheckResult, percent, times
from llm_parity.records.finding import Finding, error, info, listing
from llm_parity.records.measurements import NOT_FINITE, Block, Measurements
from llm_parity.records.trace import OPERANDS

_MOST_FINDINGS = 6
_WHAT = {"sum": "the residual sum's error", "rotary": "its rotary embedding's error", "router": "the router's error"}
_WHAT["layer"] = "the error of what the layer adds"
_CODES: dict[str, str] = {"choice": "router", **dict.fromkeys(OPERANDS, "attention")}
_ROTARY = (
    ". So the fault is in the rotation of queries and keys. Compare the engine's RoPE base and scaling with "
    "config.json (model.rotary_emb in transformers), or try another rotary kernel"
)
_ROTATION = (
    ". They are right at position 0, so the fault is in the rotation of queries and keys (RoPE), or in the positions "
    "that it gets"
)
_WHAT |= {operand: f"the error of its {operand}" for operand in OPERANDS}


@dataclass(frozen=True)
class Phase:
    """A block's prefill rows, or its decode rows."""

    name: str
    score: float
    limit: float
    gain: float
    gain_unit: float
    gain_limit: float

    @property
    def gain_score(self) -> float:
        return abs(self.gain) / self.gain_unit


@dataclass(frozen=True)
class Scored:
    block: Block
    rows: np.ndarray
    phases: list[Phase]
    row_limit: float

    @property
    def pooled(self) -> list[Phase]:
        return [phase for phase in self.phases if not is_within(phase.score, phase.limit)]

    @property
    def scaled(self) -> list[Phase]:
        return [phase for phase in self.phases if not is_within(phase.gain_score, phase.gain_limit)]

    @property
    def is_faulty(self) -> bool:
        return bool(self.pooled or self.scaled or not is_within(self.rows.max(), self.row_limit))


def score_blocks(blocks: list[Block], limits: Limits) -> list[Scored]:
    """A kernel's own bias is the same in every layer, so a change of scale is measured from the other layers'."""
    gains: dict[tuple[str, str], list[float]] = defaultdict(list)
    for block in blocks:
        if block.step or block.kind in ("attention", "mlp", "mixer", "layer", "norm", *OPERANDS):
            gains[_kind_of(block)].append(float(np.median(block.gain)) / block.unit)
    biases = {kind: float(np.clip(np.median(own), -MOST_TRUNCATION, 0)) for kind, own in gains.items()}
    return [_score_block(block, biases.get(_kind_of(block), 0.0) * block.unit, limits) for block in blocks]


def _kind_of(block: Block) -> tuple[str, str]:
    """Equal for the same step of two layers."""
    return block.kind, (block.step or "").removeprefix(block.name)


def _score_block(block: Block, bias: float, limits: Limits) -> Scored:
    # The twin's error in one row is a single draw, so it counts only where it is above the typical one.
    floors = block.floor[np.isfinite(block.floor)]
    typical = max(float(np.median(floors)) if len(floors) else 0, block.unit)
    rows = block.error / np.maximum(block.floor, typical)
    phases = []
    for name, chosen in (("prefill", ~block.rows.decode), ("decode", block.rows.decode)):
        if count := int(chosen.sum()):
            gain = float(np.median(block.gain[chosen])) - bias if count >= LEAST_FOR_GAIN else 0.0
            score = float(np.sqrt(np.mean(rows[chosen].astype(float) ** 2)))
            limit = for_sample(limits.block, limits.row, count)
            gain_limit = for_sample(limits.gain, limits.row / 2, count)
            phases.append(Phase(name, score, limit, gain, max(block.unit, typical / 3), gain_limit))
    return Scored(block, rows, phases, limits.row)


def check_layers(measured: Measurements, limits: Limits) -> CheckResult:
    if measured.skipped_blocks:
        text = "the engine did not run it once for each token, as it did in other layers. No block could be replayed."
        return CheckResult("layers", [error("layers", "block-skipped", text, name) for name in measured.skipped_blocks])
    scored = score_blocks(measured.blocks, limits)
    faulty = [item for item in scored if item.is_faulty]
    # An attention block is replayed in steps, and the first that is wrong speaks for it.
    firsts: dict[str, Scored] = {}
    for item in faulty:
        firsts.setdefault(item.block.name, item)
    findings = [_finding(item) for item in firsts.values()]
    if len(findings) > _MOST_FINDINGS:
        rest = list(firsts)[_MOST_FINDINGS:]
        text = f"{len(rest)} later modules are faulty too: {listing(rest)}."
        findings = [*findings[:_MOST_FINDINGS], error("layers", "more-blocks", text)]
    if measured.unreplayed:
        text = f"The trace lacks rows of requests {listing(measured.unreplayed)}, so their blocks were not replayed."
        findings.append(info("layers", "partly-replayed", text))
    if measured.unpaired_blocks:
        text = f"The engine has no module like {listing(measured.unpaired_blocks, 2)}. Each was judged with its layer."
        findings.append(info("layers", "blocks-unpaired", text))
    metrics = {
        "block_score": max(phase.score for item in scored for phase in item.phases),
        "row_score": max(float(item.rows.max()) for item in scored),
        "gain_score": max(phase.gain_score for item in scored for phase in item.phases),
    }
    requests = frozenset(request for item in faulty for request in _requests(item))
    return CheckResult("layers", findings, metrics, requests=requests)


def _requests(item: Scored) -> list[int]:
    """Those in which the fault shows."""
    every = item.block.rows.request
    limit = min(phase.limit for phase in item.phases)
    shown = [int(r) for r in np.unique(every[every >= 0]) if np.sqrt(np.mean(item.rows[every == r] ** 2)) > limit]
    return sorted({*shown, *every[(item.rows > item.row_limit) & (every >= 0)].tolist()})


def _finding(item: Scored) -> Finding:
    block, what = item.block, _WHAT.get(item.block.kind, "error")
    is_scale = False
    subject = f"its {block.kind} are" if block.kind in OPERANDS else "its output is"
    if block.step:
        rows = f"the {'output' if block.kind == 'projection' else 'input'} of {block.step.rpartition('.')[2]}"
        what, subject = f"the error in {rows}", f"{rows} is"
    if block.kind == "choice":
        wrong = item.rows > min(phase.limit for phase in item.phases)
        text = (
            f"for {wrong.sum()} of {len(wrong)} tokens the engine took other experts than its router's scores call for"
        )
    elif (block.error >= NOT_FINITE).any():
        text = f"{subject} not finite"
    elif phases := item.pooled or item.scaled:
        worst = max(phases, key=lambda phase: phase.score)
        scale = f"{subject} {percent(abs(worst.gain))} too {'large' if worst.gain > 0 else 'small'}"
        if item.pooled:
            text = f"{what} is {times(worst.score, worst.limit)}"
            is_scale = abs(worst.gain) > 0.8 * np.median(block.error) and worst in item.scaled
            text += f"; {subject} gone" if worst.gain < -0.999 else f"; {scale}" if is_scale else ""
        else:
            text = f"{scale}, which is {times(worst.gain_score, worst.gain_limit)}"
        if len(phases) < len(item.phases):
            text += f", in {worst.name} steps only"
    else:
        row = int(item.rows.argmax())
        text = f"{what} at position {block.rows.position[row]} is {times(float(item.rows[row]), item.row_limit)}"
    bad = item.rows > min(phase.limit for phase in item.phases)
    if block.kind != "rotary" and bad.any():
        requests, start = _requests(item), int(block.rows.position[item.rows > item.rows.max() / 4].min())
        if requests and len(requests) < len(np.unique(block.rows.request)):
            text += f"; it shows in request{'s' * (len(requests) > 1)} {listing(requests, 8)}"
        earlier = block.rows.position < start
        if start > 16 and earlier.any() and not bad[earlier].any() and not block.rows.decode[bad].all():
            text += f"; it starts at position {start}"
    if block.rank is not None:
        text += f"; the ranks disagree, and rank {block.rank} is furthest off"
    if block.kind == "rotary":
        text += _ROTARY
    text += _ROTATION if _is_wrongly_rotated(item) and not is_scale else ""
    return error("layers", f"{_CODES.get(block.kind, block.kind)}-error", f"{text}.", block.name)


def _is_wrongly_rotated(item: Scored) -> bool:
    """Nothing else that makes queries and keys depends on the position, but for a scale in a few models."""
    first, limit = item.block.rows.position == 0, min(phase.limit for phase in item.phases)
    if item.block.kind not in ("queries", "keys") or not item.pooled or not first.any():
        return False
    return bool(item.rows[first].max() < limit and item.rows[~first].max(initial=0) > item.row_limit)
