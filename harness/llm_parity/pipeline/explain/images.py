"""Causes of wrong numbers in prompts with images, found by running the reference as the engine may have run."""

import contextlib
from collections.abc import Iterator

from llm_parity.checks.block_scores import score_blocks
from llm_parity.checks.limits import Limits
from llm_parity.checks.logits import check_logits
from llm_parity.measure.captures import Measured
from llm_parity.measure.traces import measure
from llm_parity.records.coverage import Plan
from llm_parity.records.finding import Finding, error
from llm_parity.records.workload import Workload
from llm_parity.reference.models.reference import Reference
from llm_parity.reference.models.streamed import StreamedReference

_MOST_TRIED = 8
_CAUSAL = (
    "The engine has the wrong mask for the image tokens: it lets each see only the tokens before it, and this model "
    "lets {} see each other. With a causal mask, transformers gives the engine's numbers."
)


def image_causes(
    measured: Measured, plan: Plan, failing: list[int], reference: Reference, limits: Limits
) -> list[tuple[Finding, tuple[int, ...]]]:
    """Return each cause with the requests that it explains."""
    workload = measured.workload
    unmeasured = measured.images.with_other_tokens if measured.images else ()
    tried = [at for at in failing if workload.requests[at].chat and at not in unmeasured][:_MOST_TRIED]

    def right_among(requests: list[int], changed: Workload) -> tuple[int, ...]:
        trial = measure(
            reference, changed, measured.trace, [*plan.taps], None, requests, False, from_cache=plan.from_cache
        )
        wrong = {at for item in score_blocks(trial.blocks, limits) for at in item.faulty_requests}
        logits = check_logits(trial, limits)
        wrong |= logits.requests or ({*requests} if logits.state != "passed" else set())
        return tuple(at for at in requests if at not in wrong)

    causes: list[tuple[Finding, tuple[int, ...]]] = []
    for at in tried:
        request = workload.requests[at]
        alike = (other for other in workload.with_images if workload.requests[other].token_ids == request.token_ids)
        for other in (other for other in alike if workload.requests[other].chat != request.chat):
            requests = [*workload.requests[:at], request.but(input=workload.requests[other].input)]
            if right_among([at], workload.but(requests=(*requests, *workload.requests[at + 1 :]))):
                text = (
                    f"The engine answers request {at} with the image of request {other}, which has the same text. "
                    "One of its caches takes the two images for one."
                )
                causes.append((error("logits", "image-swapped", text).but(is_cause=True), (at,)))
                break
    if tried and not causes:
        with _causal_images(reference, workload):
            explained = right_among(tried, workload)
        if 2 * len(explained) > len(tried):
            text = _CAUSAL.format(
                "all of the prompt's tokens" if reference.bidirectional_setting else "an image's tokens"
            )
            causes.append((error("logits", "image-mask", text).but(is_cause=True), explained))
    return causes


@contextlib.contextmanager
def _causal_images(reference: Reference, workload: Workload) -> Iterator[None]:
    variants = {reference.variant(workload.requests[at].adapter) for at in workload.with_images}
    sides = [side for variant in variants if isinstance(variant, StreamedReference) for side in variant.sides]
    for side in sides:
        side.has_causal_images = True
    try:
        yield
    finally:
        for side in sides:
            side.has_causal_images = False
