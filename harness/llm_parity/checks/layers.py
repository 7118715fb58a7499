"""Layers: errors do not pile up in block replay, so a healthy block scores about 1 and a faulty one stands alone."""

import numpy as np

from llm_parity.checks.block_scores import Phase, Scored, score_blocks
from llm_parity.checks.limits import Limits
from llm_parity.checks.result import CheckResult, in_slot, percent, times
from llm_parity.checks.suspects import followed_suspects
from llm_parity.records.finding import Finding, error, info, listing
from llm_parity.records.measurements import NOT_FINITE, Measurements
from llm_parity.records.symptoms import Symptom, in_requests
from llm_parity.records.trace import OPERANDS

_ROTATED = ("queries", "keys")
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


def check_layers(measured: Measurements, limits: Limits) -> CheckResult:
    scored = score_blocks(measured.blocks, limits)
    faulty = [item for item in scored if item.is_faulty]
    # An attention block is replayed in steps, and the first that is wrong speaks for it.
    firsts: dict[str, Scored] = {}
    for item in faulty:
        firsts.setdefault(item.block.name, item)
    findings = [_skipped(item, measured) or finding_of(item) for item in firsts.values()]
    if len(findings) > _MOST_FINDINGS:
        rest = list(firsts)[_MOST_FINDINGS:]
        text = f"{len(rest)} later modules are faulty too: {listing(rest)}."
        findings = [*findings[:_MOST_FINDINGS], error("layers", "more-blocks", text)]
    symptoms = _symptoms(faulty, measured)
    for followed in followed_suspects(measured.suspects, firsts, limits):
        findings.append(followed.finding(is_cause=not firsts or next(iter(firsts)) in followed.blocks))
        if not firsts.keys() & followed.blocks:  # Otherwise it is the cause of symptoms that are there already.
            symptoms += [in_requests("layers", findings[-1].code, (), block) for block in followed.blocks]
    if measured.unreplayed:
        text = f"The trace lacks rows of requests {listing(measured.unreplayed)}, so their blocks were not replayed."
        findings.append(info("layers", "partly-replayed", text))
    if measured.unpaired_blocks:
        text = f"The engine has no module like {listing(measured.unpaired_blocks, 2)}. Each was judged with its layer."
        findings.append(info("layers", "blocks-unpaired", text))
    return CheckResult("layers", findings, metrics_of(scored), symptoms=symptoms)


def metrics_of(scored: list[Scored]) -> dict[str, float]:
    return {
        "block_score": max(phase.score for item in scored for phase in item.phases),
        "row_score": max(float(item.rows.max()) for item in scored),
        "gain_score": max(phase.gain_score for item in scored for phase in item.phases),
    }


def _symptoms(faulty: list[Scored], measured: Measurements) -> list[Symptom]:
    symptoms = []
    for item in faulty:
        finding = _skipped(item, measured) or finding_of(item)
        code = "rotary-error" if _follows_from_rotary(item, faulty) else finding.code
        symptoms.append(in_requests("layers", code, item.faulty_requests, finding.where))
    return symptoms


def _follows_from_rotary(item: Scored, faulty: list[Scored]) -> bool:
    """Return whether a faulty rotary embedding explains this.

    Layers with equal settings share a rotary embedding, which is probed in the first of them only.
    """
    rotary = next((other for other in faulty if other.block.kind == "rotary"), None)
    if rotary is None:
        return False
    if item.block.kind in _ROTATED:
        return _is_right_at_first_position(item) or not _is_right_at_first_position(rotary)
    # The reference cannot go on from such queries or keys, so the block's output has their error.
    same_block = (other.block for other in faulty if other.block.name == item.block.name)
    return item.block.kind == "attention" and any(block.is_unrelated and block.kind in _ROTATED for block in same_block)


def _skipped(item: Scored, measured: Measurements) -> Finding | None:
    """Report a block that the engine skipped.

    A block that no probe saw run is at fault only where its layer is wrong too.
    """
    block = next((name for name in item.block.spans if name in measured.uncalled_blocks), None)
    text = "the engine did not run it once for each token, and what its layer adds is wrong."
    return error("layers", "block-skipped", text, block) if block else None


def finding_of(item: Scored) -> Finding:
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
    elif item.faulty_groups:
        text = _in_groups(item, what, subject)
    else:
        row = int(item.rows.argmax())
        text = f"{what} at position {block.rows.position[row]} is {times(float(item.rows[row]), item.row_limit)}"
    bad = item.rows > min(phase.limit for phase in item.phases)
    if 0 < len(requests := item.faulty_requests) < len(np.unique(block.rows.request)):
        text += f"; it shows in request{'s' * (len(requests) > 1)} {listing(requests, 8)}"
    if block.kind != "rotary" and bad.any():
        start = int(block.rows.position[item.rows > item.rows.max() / 4].min())
        earlier = block.rows.position < start
        if start > 16 and earlier.any() and not bad[earlier].any() and not block.rows.decode[bad].all():
            text += f"; it starts at position {start}"
    if block.rank is not None:
        text += f"; the ranks disagree, and rank {block.rank} is furthest off"
    if block.kind == "rotary":
        text += _ROTARY
    text += _ROTATION if _is_wrongly_rotated(item) and not is_scale else ""
    return error("layers", f"{_CODES.get(block.kind, block.kind)}-error", f"{text}.", block.name)


def _in_groups(item: Scored, what: str, subject: str) -> str:
    def excess(phase: Phase) -> float:
        return max(phase.score / phase.limit, phase.gain_score / phase.gain_limit)

    worst = max(item.faulty_groups, key=excess)
    if worst.has_gain and worst.gain_score / worst.gain_limit >= excess(worst):
        size = f"{percent(abs(worst.gain))} too {'large' if worst.gain > 0 else 'small'}"
        text = f"{subject} {size}, which is {times(worst.gain_score, worst.gain_limit)}"
    else:
        text = f"{what} is {times(worst.score, worst.limit)}"
    if worst.positions:
        return f"{text}, at positions {worst.positions[0]:,} to {worst.positions[-1]:,}"
    return text if worst.slot is None else f"{text}, {in_slot(worst.slot)}"


def _is_right_at_first_position(item: Scored) -> bool:
    first, limit = item.block.rows.position == 0, min(phase.limit for phase in item.phases)
    return bool(first.any() and item.rows[first].max() < limit)


def _is_wrongly_rotated(item: Scored) -> bool:
    """Return whether it is wrong only past position 0.

    Nothing else that makes queries and keys depends on the position, but for a scale in a few models.
    """
    later = item.rows[item.block.rows.position > 0]
    is_wrong_later = bool(item.pooled) and later.max(initial=0) > item.row_limit
    return bool(item.block.kind in _ROTATED and is_wrong_later and _is_right_at_first_position(item))
