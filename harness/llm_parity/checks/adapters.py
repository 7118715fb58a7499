"""Is the adapter applied? A weak one may be ignored with no log-probability over its limit."""

from statistics import fmean

from llm_parity.checks.limits import LEAST_FOR_ADAPTER, SUSPECT_SCORE, TIMES_NEARER
from llm_parity.checks.tokens import noise_at
from llm_parity.records.case import Workload
from llm_parity.records.finding import Finding, error
from llm_parity.records.measurements import Measurements


def requests_in_doubt(measured: Measurements, workload: Workload) -> list[int]:
    """Those with an adapter, if they are far enough from the truth that the base model might fit them better."""
    noise = noise_at(measured)
    adapted = [p for p in measured.positions if workload.requests[p.request].adapter is not None]
    scores = [position.error / noise(position) for position in adapted if position.error is not None]
    if len(scores) < LEAST_FOR_ADAPTER or fmean(scores) < SUSPECT_SCORE:
        return []
    return sorted({position.request for position in adapted})


def ignored_adapter(measured: Measurements, on_base: Measurements | None) -> list[Finding]:
    """`on_base` has the same tokens, measured against the base model."""
    base = {(p.request, p.index): p.error for p in (on_base.positions if on_base else ()) if p.error is not None}
    own = {(p.request, p.index): p.error or 0 for p in measured.positions if (p.request, p.index) in base}
    if len(own) < LEAST_FOR_ADAPTER:
        return []
    from_adapter, from_base = fmean(own.values()), fmean(base[place] for place in own)
    if TIMES_NEARER * from_base >= from_adapter:
        return []
    text = (
        f"The log-probabilities are {from_adapter:.2g} from the adapter's, and only {from_base:.2g} from the base "
        "model's. The engine ignores the adapter."
    )
    return [error("logits", "adapter-ignored", text).but(is_cause=True)]
