"""Decides, before a case runs, what it will compare."""

from llm_parity.checkpoints.layout import Layout
from llm_parity.engines.protocol import Audit, Fit, LoadedEngine, ProbeFailure, Traits
from llm_parity.engines.vllm.settings import NGRAM_DRAFTS
from llm_parity.pipeline.planning.prepare import ReadyCase
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.record.asking import deployment_for
from llm_parity.pipeline.record.kernel_arithmetic import kernels_of
from llm_parity.records.coverage import NOT_ASKED, Gap, Kernel, Plan
from llm_parity.records.finding import listing
from llm_parity.records.trace import Tap
from llm_parity.reference.case_files import has_own_kernels, unmodelled_arithmetic
from llm_parity.reference.spec import are_plain_lora, streamed_layout

MOST_TRACE_BYTES = 32 * 2**30
_SEE_LOG = "The engine's log has more."


def plan_for(
    ready: ReadyCase, engine: LoadedEngine, traits: Traits, scope: Scope, free_bytes: int
) -> tuple[Plan, list[Gap]]:
    """The gaps are what the disk has no room for. A server's level falls to `text` if it gives nothing more."""
    kernels, gaps = _kernels(ready, engine, traits)
    closed, unsure = _why_no_insides(ready, traits, kernels), _why_probes_may_not_fit(ready)
    why_no_layers, why_no_weights = closed, closed
    if not closed and deployment_for(ready).compiled:
        why_no_layers = "layer probes need eager mode"
    if not closed and ready.files.reference_has_adapter_merged:
        why_no_weights = "the reference has the adapter merged in, and the engine keeps it apart"
    why_no_layers = why_no_layers or (None if scope.layers else NOT_ASKED)
    why_no_weights = why_no_weights or (None if scope.weights else NOT_ASKED)

    fit = Fit()
    try:
        fit = fit if why_no_layers else engine.fit()
    except ProbeFailure as failure:
        gaps += [] if unsure else [Gap(check="layers", reason=f"the probes failed: {failure}", way_out=_SEE_LOG)]
    taps, why_no_layers = fit.taps, why_no_layers or fit.why_not
    if fit.unpaired_layers and not unsure:
        reason = f"nothing in the engine pairs with {listing(fit.unpaired_layers, 2)}"
        gaps.append(Gap(check="layers", reason=reason, way_out="Try --engine-arg model_impl=transformers."))
    every = range(len(ready.workload.requests) if taps else 0)
    bounded, fitting = (_requests_that_fit(ready, taps, room) for room in (MOST_TRACE_BYTES, free_bytes // 2))
    recorded = bounded
    if traits.taps and free_bytes // 2 < MOST_TRACE_BYTES and fitting != bounded:
        recorded = fitting
        reason = f"the disk has no room for the rows of requests {listing(sorted({*bounded} - {*fitting}))}"
        way_out = "Free some space, or set PARITY_CACHE to another disk."
        gaps.append(Gap(check="layers" if taps else "logits", reason=reason, way_out=way_out))
    if len(bounded) < len(every):
        why_no_layers = f"the rows of only {len(bounded)} of {len(every)} requests fit in {MOST_TRACE_BYTES >> 30} GB"
    why_no_layers = why_no_layers or unsure
    plan = Plan(
        level="outputs" if why_no_layers else "layers" if _has_unpaired_blocks(ready, taps) else "blocks",
        taps=tuple(taps),
        replayed=tuple(recorded if taps else ()),
        without_logits=tuple(sorted({*range(len(ready.workload.requests))} - {*recorded})),
        probes=traits.taps and not unsure,
        weights=not why_no_weights,
        text=scope.text,
        path=scope.path,
        explain=scope.explain,
        why_no_layers=why_no_layers,
        why_no_weights=why_no_weights,
        lens=_has_lens(ready),
        rotary=fit.has_rotary,
        unaudited=(),
        uncalled_blocks=tuple(fit.uncalled_blocks),
        truncating_blocks=fit.truncating_blocks,
        kernels=kernels,
    )
    return plan, gaps


def _kernels(ready: ReadyCase, engine: LoadedEngine, traits: Traits) -> tuple[tuple[Kernel, ...] | None, list[Gap]]:
    model = ready.files.engine_model
    if not traits.taps or not has_own_kernels(ready.case, model) or not streamed_layout(model):
        return None, []
    try:
        return kernels_of(ready, engine), []
    except ProbeFailure as failure:
        return None, [Gap(check="logits", reason=f"the engine's kernels are not known: {failure}", way_out=_SEE_LOG)]


def _has_unpaired_blocks(ready: ReadyCase, taps: list[Tap]) -> bool:
    layout = ready.files.sources.original.layout
    return layout is not None and not {*layout.main_blocks} <= {tap.module for tap in taps if tap.part == "output"}


def _has_lens(ready: ReadyCase) -> bool:
    """Some models project the stream to another width before the head."""
    layout = ready.files.sources.original.layout
    return bool(layout and layout.final_norm and layout.expected[layout.embedding_tensor][1] == layout.width)


def _why_no_insides(ready: ReadyCase, traits: Traits, kernels: tuple[Kernel, ...] | None) -> str | None:
    original = ready.files.sources.original
    if not traits.taps:
        return "a server's API does not show layers or weights"
    if arithmetic := unmodelled_arithmetic(ready.case, ready.files.engine_model, kernels):
        return f"the harness has no model of the arithmetic of {arithmetic}"
    if not streamed_layout(original):
        return f"the reference cannot run this model ({original.config['model_type']}) a layer at a time"
    if not are_plain_lora(ready.files.reference_adapters):
        return "the reference cannot run this kind of adapter a layer at a time"
    return None


def _why_probes_may_not_fit(ready: ReadyCase) -> str | None:
    """They are tried all the same."""
    if ready.case.gpu_count > ready.case.ranks:
        return "layer probes do not follow pipeline or data parallelism"
    drafts = ready.case.engine_args.get("speculative_config")
    if drafts and not (isinstance(drafts, dict) and drafts.get("method") == "ngram"):
        return "layer probes are not known to follow this kind of speculative decoding"
    return None


def _requests_that_fit(ready: ReadyCase, taps: list[Tap], room: int) -> list[int]:
    """Those whose rows and logits are recorded."""
    model, workload = ready.files.sources.original, ready.workload
    number = 4 if ready.case.dtype == "float32" else 2
    row = sum(_width(model.layout, tap) for tap in taps if model.layout) * ready.case.ranks * number
    drafts = ready.case.engine_args.get("speculative_config") or (NGRAM_DRAFTS if workload.speculative else {})
    count = drafts.get("num_speculative_tokens") if isinstance(drafts, dict) else None
    tries = 1 + (count if isinstance(count, int) else 0)  # A rejected draft is recorded too.
    chosen = []
    for index, request in enumerate(workload.requests):
        size = row * len(request.token_ids) + (row + model.vocab_size * number) * request.max_tokens * tries
        if size <= room:
            room -= size
            chosen.append(index)
    return chosen


def _width(layout: Layout, tap: Tap) -> int:
    """A projection's rows may be wider than the stream."""
    shape = layout.expected.get(f"{tap.module}.weight", ())
    return shape[tap.part == "input"] if len(shape) == 2 else layout.width


def excused_from_audit(layout: Layout | None, audit: Audit, is_replayed: bool) -> tuple[str, ...]:
    """Return the tensors that the audit need not show. Any other that it lacks is a gap.

    One that the engine has under no known name is left to block replay, unless it is a matrix, which any engine holds.
    """
    if layout is None:
        return ()
    matrices = {*layout.projections, layout.embedding_tensor, layout.head_tensor}
    excused = audit.unreadable | (audit.unpaired - matrices if is_replayed else set())
    return tuple(name for name in layout.text_tensors if name in excused)
