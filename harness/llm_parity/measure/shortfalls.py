"""Where the probes gave less than the plan says."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.records.coverage import Gap, Plan
from llm_parity.records.finding import listing
from llm_parity.records.measurements import Measurements
from llm_parity.records.trace import RankTrace

_WAY_OUT = "The probes do not fit this engine or these settings. Leave out those that change how the model is run."


def of_probes(
    plan: Plan, numbers: Measurements, ranks: list[RankTrace], count: int, model: Checkpoint, has_internals: bool
) -> list[Gap]:
    """`count` is how many ranks there should be."""
    reasons: dict[str, str | None] = {}
    if plan.taps:
        reasons["layers"] = _of_layers(plan, numbers, len(ranks), count)
        has_rotary = any(block.kind == "rotary" for block in numbers.blocks)
        if has_internals and plan.rotary and numbers.has_angles and not has_rotary:
            reasons["layers"] = reasons["layers"] or "the rotary embedding was not probed"
    elif plan.probes and (count_lacking := _lacking_logits(plan, numbers)):
        problem = next((rank.problem for rank in ranks if rank.problem), None)
        reasons["logits"] = problem or f"the logits of {count_lacking} positions were not recorded"
    if plan.weights and has_internals:
        reasons["weights"] = _of_weights(plan, numbers, count, model)
    return [Gap(check=check, reason=reason, way_out=_WAY_OUT) for check, reason in reasons.items() if reason]


def _lacking_logits(plan: Plan, numbers: Measurements) -> int:
    spared = set(plan.without_logits)
    return sum(count for request, count in numbers.unrecorded_logits.items() if request not in spared)


def _of_layers(plan: Plan, numbers: Measurements, ranks: int, count: int) -> str | None:
    if numbers.trace_problem and plan.replayed:
        return numbers.trace_problem
    if numbers.lost_taps:
        return f"the probe on {numbers.lost_taps[0]} did not get one row for each token"
    if ranks != count:
        return f"{ranks} of {count} ranks recorded rows"
    if lacking := [request for request in numbers.unreplayed if request in plan.replayed]:
        return f"the trace lacks rows of requests {listing(lacking)}"
    if numbers.unreached_taps:
        return f"the reference has no rows like those of {listing(numbers.unreached_taps, 2)}"
    if count_lacking := _lacking_logits(plan, numbers):
        return f"the logits of {count_lacking} positions were not recorded, so the head was not replayed"
    return None


def _unprobed(numbers: Measurements, model: Checkpoint, rank: int | None = None) -> list[str]:
    shown = (weight for weight in numbers.weights if rank in (None, weight.rank) or weight.is_expert)
    probed = {name for weight in shown for name in weight.covers}
    return [name for name in (model.layout.text_tensors if model.layout else ()) if name not in probed]


def _excused(plan: Plan, model: Checkpoint) -> set[str]:
    experts = (name for name in model.expected if ".experts." in name)
    return set(experts if plan.unaudited is None else plan.unaudited)


def left_to_replay(plan: Plan, numbers: Measurements, model: Checkpoint) -> list[str]:
    excused = _excused(plan, model)
    return [name for name in _unprobed(numbers, model) if name in excused]


def _of_weights(plan: Plan, numbers: Measurements, count: int, model: Checkpoint) -> str | None:
    excused = _excused(plan, model)
    for rank in range(count) if count > 1 else [None]:
        if absent := [name for name in _unprobed(numbers, model, rank) if name not in excused]:
            return f"{'the engine' if rank is None else f'rank {rank}'} did not show {listing(absent, 2)}"
    return None
