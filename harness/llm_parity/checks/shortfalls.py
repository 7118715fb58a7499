"""Where the engine or the probes gave less than the plan says."""

from llm_parity.measure.captures import Measured
from llm_parity.records.coverage import Gap, Plan
from llm_parity.records.finding import listing
from llm_parity.records.measurements import Measurements

_WAY_OUT = "The probes do not fit this engine or these settings. Leave out those that change how the model is run."


def shortfalls(plan: Plan, measured: Measured) -> list[Gap]:
    gaps = []
    if requests := measured.requests_without_token_ids:
        reason = f"the server's text does not tell which tokens it generated for requests {listing(requests)}"
        gaps.append(Gap(check="tokens", reason=reason, way_out="Let it give log-probabilities, or use other prompts."))
    numbers, reasons = measured.numbers, dict[str, str | None]()
    if plan.taps:
        reasons["layers"] = _of_layers(plan, measured)
    elif plan.probes and (count := _lacking_logits(plan, numbers)):
        problem = next((rank.problem for rank in measured.trace.ranks if rank.problem), None)
        reasons["logits"] = problem or f"the logits of {count} positions were not recorded"
    if plan.weights and measured.has_internals:
        reasons["weights"] = _of_weights(plan, measured)
    return gaps + [Gap(check=check, reason=reason, way_out=_WAY_OUT) for check, reason in reasons.items() if reason]


def _lacking_logits(plan: Plan, numbers: Measurements) -> int:
    spared = set(plan.without_logits)
    return sum(count for request, count in numbers.unrecorded_logits.items() if request not in spared)


def _of_layers(plan: Plan, measured: Measured) -> str | None:
    numbers, recorded_ranks, ranks = measured.numbers, len(measured.trace.ranks), measured.engine_config.ranks
    if numbers.trace_problem and plan.replayed:
        return numbers.trace_problem
    if numbers.lost_taps:
        return f"the probe on {numbers.lost_taps[0]} did not get one row for each token"
    if recorded_ranks != ranks:
        return f"{recorded_ranks} of {ranks} ranks recorded rows"
    if lacking := [request for request in numbers.unreplayed if request in plan.replayed]:
        return f"the trace lacks rows of requests {listing(lacking)}"
    if numbers.unreached_taps:
        return f"the reference has no rows like those of {listing(numbers.unreached_taps, 2)}"
    if count := _lacking_logits(plan, numbers):
        return f"the logits of {count} positions were not recorded, so the head was not replayed"
    if plan.from_cache and measured.layout:
        judged = {block.name for block in numbers.blocks if block.kind in ("values", "norm")}
        if unjudged := [tap.module for tap in plan.taps if measured.layout.block_of(tap.module) not in judged]:
            return f"before {unjudged[0]}, the choice of experts is all but a tie in every row"
    has_rotary = any(block.kind == "rotary" for block in numbers.blocks)
    if measured.has_internals and plan.rotary and numbers.has_angles and not has_rotary:
        return "the rotary embedding was not probed"
    return None


def _unprobed(measured: Measured, rank: int | None = None) -> list[str]:
    shown = (weight for weight in measured.numbers.weights if rank in (None, weight.rank) or weight.is_expert)
    probed = {name for weight in shown for name in weight.covers}
    return [name for name in (measured.layout.text_tensors if measured.layout else ()) if name not in probed]


def _is_excused(plan: Plan, tensor: str) -> bool:
    return ".experts." in tensor if plan.unaudited is None else tensor in plan.unaudited


def left_to_replay(plan: Plan, measured: Measured) -> list[str]:
    """Return the tensors that the audit did not show, and need not."""
    return [name for name in _unprobed(measured) if _is_excused(plan, name)]


def _of_weights(plan: Plan, measured: Measured) -> str | None:
    ranks = measured.engine_config.ranks
    for rank in range(ranks) if ranks > 1 else [None]:
        if absent := [name for name in _unprobed(measured, rank) if not _is_excused(plan, name)]:
            return f"{'the engine' if rank is None else f'rank {rank}'} did not show {listing(absent, 2)}"
    return None
