"""How much of an adapter's update is served? A weak one may be lost with no log-probability over its limit."""

from collections import defaultdict
from collections.abc import Mapping

from llm_parity.checks.limits import LEAST_SHARE, SHARE_SIGMAS, Limits
from llm_parity.checks.result import CheckResult
from llm_parity.checks.tokens import by_request, noise_at
from llm_parity.measure.adapter_effect import Share, share_of
from llm_parity.records.finding import Finding, error, listing
from llm_parity.records.measurements import Measurements, Position
from llm_parity.records.symptoms import in_requests
from llm_parity.records.workload import Workload


def is_mostly_gone(share: Share) -> bool:
    return share.value < LEAST_SHARE and 1 - share.value > SHARE_SIGMAS * share.standard_error


def is_known(share: Share) -> bool:
    """Return whether the whole update could have been told from none of it."""
    return SHARE_SIGMAS * share.standard_error < 1


def check_adapters(
    measured: Measurements, workload: Workload, limits: Limits, lora_flags: Mapping[str, object]
) -> CheckResult:
    """Judge the share of the update over each adapter's requests together, and over each of them."""
    noise, by_adapter = noise_at(measured), defaultdict(list)
    for position in measured.positions:
        if position.effect:
            by_adapter[workload.requests[position.request].adapter].append(position)

    def share_in(positions: list[Position]) -> Share | None:
        return share_of([p.effect for p in positions if p.effect], list(map(noise, positions)))

    def is_gone(positions: list[Position]) -> bool:
        """Return whether the update is lost.

        The base must explain the error: another fault moves the logits too, in a direction of its own.
        """
        share, effects = share_in(positions), [p.effect for p in positions if p.effect]
        if share is None or not is_mostly_gone(share):
            return False
        unexplained = sum(effect.served - share.value * effect.product for effect in effects)
        missing = (1 - share.value) ** 2 * sum(effect.intended for effect in effects)
        return unexplained <= max(missing / 4, limits.logprob**2 * sum(noise(p) ** 2 for p in positions))

    shares = [share.value for share in map(share_in, by_adapter.values()) if share and is_known(share)]
    metrics = {"update_share": min(shares)} if shares else {}
    groups = [
        *by_adapter.values(),
        *(group for adapted in by_adapter.values() for group in by_request(adapted).values()),
    ]
    if not (gone := list(filter(is_gone, groups))):
        return CheckResult("logits", [], metrics)
    requests = sorted({position.request for group in gone for position in group})
    where = "" if any(gone[0] is adapted for adapted in by_adapter.values()) else f" in request {gone[0][0].request}"
    text = f"The engine ignores the adapter{where}: it serves {share_in(gone[0])} of the update."
    text += settings_hint(lora_flags)
    finding = error("logits", "adapter-ignored", text).but(is_cause=True)
    return CheckResult("logits", [finding], metrics, symptoms=[in_requests("logits", finding.code, requests)])


def settings_hint(lora_flags: Mapping[str, object]) -> str:
    settings = [f"{name}={value}" for name, value in lora_flags.items()]
    return f" Look at its setting {listing(settings)}." if settings else ""


def lost_to_rounding(measured: Measurements, dtype: str | None) -> list[Finding]:
    """Report an update that rounding removes.

    Such an adapter does nothing on any engine, and so the two sides agree.
    """
    kept = min(measured.kept_by_rounding.values(), default=1.0)
    if kept >= LEAST_SHARE:
        return []
    way_out = "" if dtype == "float32" else " If it is meant to be so weak, serve it in a finer --dtype."
    text = (
        f"The adapter's update is so small that rounding to {dtype} leaves {max(kept, 0):.0%} of it, in transformers "
        f"too. Check lora_alpha, and that this is the trained adapter.{way_out}"
    )
    return [error("checkpoint", "update-lost", text).but(is_cause=True)]
