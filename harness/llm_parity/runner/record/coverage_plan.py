"""Decides, before a case runs, what it will compare."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.engines.protocol import Traits
from llm_parity.records.coverage import Gap, Plan
from llm_parity.records.finding import listing
from llm_parity.records.trace import Tap
from llm_parity.reference.comparing.replay import taps_for
from llm_parity.reference.spec import are_plain_lora, family_of
from llm_parity.runner.planning.files import unmodelled_arithmetic
from llm_parity.runner.planning.prepare import ReadyCase
from llm_parity.runner.planning.scope import Scope
from llm_parity.runner.record.asking import deployment_for

MOST_TRACE_BYTES = 32 * 2**30
NOT_ASKED = "this run did not ask for it"


def taps_of(model: Checkpoint) -> list[Tap]:
    assert model.family is not None
    return taps_for(model.family, model.config.get("num_hidden_layers") or model.config["n_layer"])


def plan_for(ready: ReadyCase, traits: Traits, scope: Scope, free_bytes: int) -> tuple[Plan, list[Gap]]:
    """The gaps are what the disk has no room for. A server's level falls to `text` if it gives nothing more."""
    closed, unsure = _why_no_insides(ready, traits), _why_probes_may_not_fit(ready)
    why_no_layers, why_no_weights = closed, closed
    if not closed and deployment_for(ready).compiled:
        why_no_layers = "layer probes need eager mode"
    if not closed and ready.files.reference_has_adapter_merged:
        why_no_weights = "the reference has the adapter merged in, and the engine keeps it apart"
    why_no_layers = why_no_layers or (None if scope.layers else NOT_ASKED)
    why_no_weights = why_no_weights or (None if scope.weights else NOT_ASKED)

    taps = [] if why_no_layers else taps_of(ready.files.sources.original)
    every = range(len(ready.workload.requests) if taps else 0)
    bounded, fitting = (_requests_that_fit(ready, len(taps), room) for room in (MOST_TRACE_BYTES, free_bytes // 2))
    replayed, gaps = bounded, []
    if free_bytes // 2 < MOST_TRACE_BYTES and fitting != bounded:
        replayed = fitting
        reason = f"the disk has no room for the rows of requests {listing(sorted({*every} - {*fitting}))}"
        gaps.append(Gap(check="layers", reason=reason, way_out="Free some space, or set PARITY_CACHE to another disk."))
    if len(bounded) < len(every):
        why_no_layers = f"the rows of only {len(bounded)} of {len(every)} requests fit in {MOST_TRACE_BYTES >> 30} GB"
    why_no_layers = why_no_layers or unsure
    plan = Plan(
        level="outputs" if why_no_layers else "blocks",
        taps=tuple(taps),
        replayed=tuple(replayed),
        probes=traits.taps and not unsure,
        weights=not why_no_weights,
        text=scope.text,
        path=scope.path,
        explain=scope.explain,
        why_no_layers=why_no_layers,
        why_no_weights=why_no_weights,
    )
    return plan, gaps


def _why_no_insides(ready: ReadyCase, traits: Traits) -> str | None:
    original = ready.files.sources.original
    if not traits.taps:
        return "a server's API does not show layers or weights"
    if not family_of(original, ready.case.trust_remote_code) or not are_plain_lora(ready.files.reference_adapters):
        return f"layers are not known for this architecture ({original.config['model_type']}) or adapter"
    if arithmetic := unmodelled_arithmetic(ready.case, ready.files.engine_model):
        return f"the harness has no model of the arithmetic of {arithmetic}"
    return None


def _why_probes_may_not_fit(ready: ReadyCase) -> str | None:
    """They are tried all the same."""
    if ready.case.gpu_count > ready.case.ranks:
        return "layer probes do not follow pipeline or data parallelism"
    if ready.case.engine_args.get("speculative_config"):
        return "layer probes do not follow speculative decoding"
    return None


def _requests_that_fit(ready: ReadyCase, taps: int, room: int) -> list[int]:
    """Every request's logits are kept, and rows take what room is left."""
    model, requests = ready.files.sources.original, ready.workload.requests
    number = 4 if ready.case.dtype == "float32" else 2
    row = taps * (model.config.get("hidden_size") or model.config.get("n_embd") or 0) * ready.case.ranks * number
    room -= sum(request.max_tokens for request in requests) * model.vocab_size * number
    chosen = []
    for index, request in enumerate(requests if taps else ()):
        if (size := row * (len(request.token_ids) + request.max_tokens)) <= room:
            room -= size
            chosen.append(index)
    return chosen
