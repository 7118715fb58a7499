"""Causes of a failure that lie in what the engine kept from before: weights, their packed copies, cached prefixes."""

from collections.abc import Iterator

from llm_parity.records.finding import Finding, error, listing
from llm_parity.records.trace import Generated, Reload
from llm_parity.records.workload import Workload, shared_length


def stale_tensors(reload: Reload, wrong: set[str]) -> Iterator[Finding]:
    """Report tensors that a reload left as they were. `wrong` are those that the audit found wrong."""
    stale = [
        name for name in reload.unchanged if name in wrong or any(tensor.startswith(f"{name}.") for tensor in wrong)
    ]
    if kept := [name for name in stale if name not in reload.unpacked]:
        text = f"The reload left out {listing(kept)}: the engine still has the old values."
        yield error("weights", "stale-weights", text, kept[0]).but(is_cause=True)
    if packed := [name for name in stale if name in reload.unpacked]:
        text = (
            f"The reload changed the parameter {listing(packed)}, but its kernel still computes with a copy of the old "
            "values. The engine must pack it again after a reload."
        )
        yield error("weights", "stale-packed-copy", text, packed[0]).but(is_cause=True)


def stale_prefix(workload: Workload, completions: list[Generated], failing: list[int]) -> Iterator[tuple[Finding, int]]:
    """Return each failing request that got more from the cache than any request with the same weights had put there."""
    for index in failing:
        request, cached = workload.requests[index], completions[index].cached_tokens or 0
        shared = [
            shared_length(request.token_ids, (*other.token_ids, *completions[at].token_ids))
            for at, other in enumerate(workload.requests)
            if at != index and other.schedule.batch <= request.schedule.batch and other.adapter == request.adapter
        ]
        if cached <= max(shared, default=0) or completions[index].preemptions:
            continue
        if request.schedule.in_place:
            source = "the adapter whose files were overwritten. Give each version of an adapter a path of its own"
        elif workload.reloaded:
            source = "the weights from before the reload, though the cache was reset"
        else:
            source = "another adapter, or other weights"
        text = (
            f"The prefix cache is stale: request {index} got {cached} tokens from it that were computed with {source}."
        )
        yield error("logits", "stale-prefix-cache", text).but(is_cause=True), index
