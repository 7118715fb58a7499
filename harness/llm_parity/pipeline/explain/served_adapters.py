"""Causes that lie in a server's adapters, whose files the harness may not have."""

from collections.abc import Iterator
from math import nan
from pathlib import Path
from statistics import median

from llm_parity.checks.limits import TIMES_NEARER
from llm_parity.checks.tokens import noise_at
from llm_parity.measure.adapter_effect import share_of
from llm_parity.measure.captures import Measured
from llm_parity.records.finding import Finding, error, listing
from llm_parity.records.measurements import Weight
from llm_parity.reference.case_files import CaseFiles

_RIGHT = 2.0


def served_adapter_causes(
    files: CaseFiles, measured: Measured, failing: list[int], faulty: list[Weight]
) -> Iterator[Finding]:
    requests, beside = measured.workload.requests, set(measured.workload.beside_other_adapters())
    alone = {request.adapter for at, request in enumerate(requests) if at not in beside}
    if failing and not faulty and set(failing) <= beside and {requests[at].adapter for at in failing} <= alone:
        text = (
            f"An adapter leaks into other requests: those are right alone, and wrong beside a request for another "
            f"adapter (requests {listing(failing)}). Until the engine is fixed, give each adapter a server of its own."
        )
        yield error("logits", "adapter-leaked", text).but(is_cause=True)
        return
    if any(not weight.name.endswith(".lora") for weight in faulty):
        return
    apart = [at for at in range(len(requests)) if at not in beside] or range(len(requests))
    of_base = _usual_score(measured, [at for at in apart if requests[at].adapter is None])
    for adapter in measured.workload.adapters if of_base < _RIGHT else ():
        own = [at for at in apart if requests[at].adapter == adapter]
        if _usual_score(measured, own) > TIMES_NEARER * max(of_base, 1):
            yield _another_adapter(Path(files.engine_adapters[adapter].source).name, measured, own)


def _usual_score(measured: Measured, requests: list[int]) -> float:
    """Return the median over positions, which a fault in a few of the requests does not move. NaN for none."""
    noise, positions = noise_at(measured.numbers), measured.numbers.positions
    return median([p.error / noise(p) for p in positions if p.request in requests and p.error is not None] or [nan])


def _another_adapter(name: str, measured: Measured, requests: list[int]) -> Finding:
    positions = [p for p in measured.numbers.positions if p.effect and p.request in requests]
    share = share_of([p.effect for p in positions if p.effect], list(map(noise_at(measured.numbers), positions)))
    text = (
        f"The server's adapter is not {name}: its base model is right, and what it adds is another update"
        f"{f', which has {share} of this one' if share else ''}. It may be an earlier checkpoint, or be scaled "
        "otherwise. Load the adapter into the server again."
    )
    return error("logits", "adapter-differs", text).but(is_cause=True)
