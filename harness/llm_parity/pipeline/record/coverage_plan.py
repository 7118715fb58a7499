"""Decides, before a case runs, what it will compare."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.layout import Layout
from llm_parity.engines.config import NGRAM_SPECULATIVE_TOKENS, EngineConfig
from llm_parity.engines.protocol import LoadedEngine, PairingResult, ProbeFailure, Traits, WeightSource
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.record.kernel_arithmetic import kernels_of
from llm_parity.records.coverage import NOT_ASKED, Gap, Kernel, Plan
from llm_parity.records.finding import listing
from llm_parity.records.trace import Tap
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.spec import are_plain_lora, streamed_layout

MOST_TRACE_BYTES = 32 * 2**30
_SEE_LOG = "The engine's log has more."


def plan_for(
    prepared: PreparedCase, engine: LoadedEngine, traits: Traits, scope: Scope, free_bytes: int
) -> tuple[Plan, list[Gap]]:
    """Return the plan, and the gaps that are known already: probes that do not fit, and a disk without room."""
    files, config, workload = prepared.files, prepared.config, prepared.workload
    layout = files.sources.original.layout
    kernels, gaps = _kernels(engine.weights, files.engine_model, config)
    why_no_insides = _why_no_insides(files, config, kernels) if engine.taps else engine.why_no_taps
    why_probes_may_miss = config.why_probes_may_not_fit
    why_no_layers, why_no_weights = why_no_insides, why_no_insides
    if not why_no_insides and prepared.files.reference_has_adapter_merged:
        why_no_weights = "the reference has the adapter merged in, and the engine keeps it apart"
    why_no_weights = why_no_weights or (None if engine.weights else "this engine does not show its weights")
    why_no_layers = why_no_layers or (None if scope.layers else NOT_ASKED)
    why_no_weights = why_no_weights or (None if scope.weights else NOT_ASKED)

    pairing = PairingResult()
    try:
        pairing = engine.taps.pair_modules() if engine.taps and not why_no_layers else pairing
    except ProbeFailure as failure:
        gaps += (
            []
            if why_probes_may_miss
            else [Gap(check="layers", reason=f"the probes failed: {failure}", way_out=_SEE_LOG)]
        )
    taps, why_no_layers = pairing.taps, why_no_layers or pairing.why_not
    if pairing.unpaired_layers and not why_probes_may_miss:
        reason = f"nothing in the engine pairs with {listing(pairing.unpaired_layers, 2)}"
        gaps.append(Gap(check="layers", reason=reason, way_out=traits.way_out_of_unpaired_layers))
    every = range(len(workload.requests) if taps else 0)
    sizes = _recorded_bytes(workload, taps, files.sources.original, traits.row_dtype or prepared.case.dtype, config)
    bounded, fitting = (_requests_that_fit(sizes, room) for room in (MOST_TRACE_BYTES, free_bytes // 2))
    recorded = bounded
    if engine.taps and free_bytes // 2 < MOST_TRACE_BYTES and fitting != bounded:
        recorded = fitting
        reason = f"the disk has no room for the rows of requests {listing(sorted({*bounded} - {*fitting}))}"
        way_out = "Free some space, or set PARITY_CACHE to another disk."
        gaps.append(Gap(check="layers" if taps else "logits", reason=reason, way_out=way_out))
    if len(bounded) < len(every):
        why_no_layers = f"the rows of only {len(bounded)} of {len(every)} requests fit in {MOST_TRACE_BYTES >> 30} GB"
    why_no_layers = why_no_layers or why_probes_may_miss
    plan = Plan(
        level="outputs" if why_no_layers else "layers" if _has_unpaired_blocks(layout, taps) else "blocks",
        taps=tuple(taps),
        replayed=tuple(recorded if taps else ()),
        without_logits=tuple(sorted({*range(len(workload.requests))} - {*recorded})),
        probes=engine.taps is not None and not why_probes_may_miss,
        weights=not why_no_weights,
        text=scope.text,
        path=scope.path,
        explain=scope.explain,
        why_no_layers=why_no_layers,
        why_no_weights=why_no_weights,
        lens=_has_lens(layout) and not pairing.from_cache,
        rotary=pairing.has_rotary,
        unaudited=(),
        uncalled_blocks=tuple(pairing.uncalled_blocks),
        truncating_blocks=pairing.truncating_blocks,
        kernels=kernels,
        context=engine.runner.context,
        from_cache=pairing.from_cache,
        tower=pairing.tower if engine.taps and workload.with_images else None,
    )
    if engine.weights and probes_weights(plan, scope):
        plan = plan.but(unaudited=excused_from_audit(engine.weights, files.engine_model.layout, plan.has_layers))
    return plan, gaps


def probes_weights(plan: Plan, scope: Scope) -> bool:
    """Return whether the weights are probed: for the audit, or for the rotary embeddings that replay needs."""
    return plan.weights or (bool(plan.taps) and scope.weights)


def _kernels(
    source: WeightSource | None, model: Checkpoint, config: EngineConfig
) -> tuple[tuple[Kernel, ...] | None, list[Gap]]:
    if source is None or not config.has_quantised_kernels(model) or not streamed_layout(model):
        return None, []
    try:
        return kernels_of(source, model, config.inflight_scheme(model)), []
    except ProbeFailure as failure:
        return None, [Gap(check="logits", reason=f"the engine's kernels are not known: {failure}", way_out=_SEE_LOG)]


def _has_unpaired_blocks(layout: Layout | None, taps: list[Tap]) -> bool:
    return layout is not None and not {*layout.main_blocks} <= {tap.module for tap in taps if tap.part == "output"}


def _has_lens(layout: Layout | None) -> bool:
    """Return whether the head can read an earlier layer's stream.

    Some models project the stream to another width before the head.
    """
    return bool(layout and layout.final_norm and layout.expected[layout.embedding_tensor][1] == layout.width)


def _why_no_insides(files: CaseFiles, config: EngineConfig, kernels: tuple[Kernel, ...] | None) -> str | None:
    original = files.sources.original
    if arithmetic := config.unmodelled_arithmetic(files.engine_model, kernels):
        return f"the harness has no model of the arithmetic of {arithmetic}"
    if not streamed_layout(original):
        return f"the reference cannot run this model ({original.config['model_type']}) a layer at a time"
    if not are_plain_lora(files.reference_adapters):
        return "the reference cannot run this kind of adapter a layer at a time"
    return None


def _recorded_bytes(
    workload: Workload, taps: list[Tap], model: Checkpoint, dtype: str | None, config: EngineConfig
) -> list[int]:
    """Return, for each request, the size of its rows and logits."""
    value_bytes = 4 if dtype == "float32" else 2
    row = sum(_width(model.layout, tap) for tap in taps if model.layout) * config.ranks * value_bytes
    speculative_tokens = config.speculative_tokens
    if workload.speculative and not config.speculative_method:
        speculative_tokens = NGRAM_SPECULATIVE_TOKENS
    # A rejected speculative token is recorded too.
    per_step = (row + model.vocab_size * value_bytes) * (1 + speculative_tokens)
    return [row * len(request.token_ids) + per_step * request.max_tokens for request in workload.requests]


def _requests_that_fit(sizes: list[int], room: int) -> list[int]:
    chosen = []
    for index, size in enumerate(sizes):
        if size <= room:
            room -= size
            chosen.append(index)
    return chosen


def _width(layout: Layout, tap: Tap) -> int:
    """Return the width of a tap's rows. A projection's rows may be wider than the stream."""
    shape = layout.expected.get(f"{tap.module}.weight", ())
    return shape[tap.part == "input"] if len(shape) == 2 else layout.width


def excused_from_audit(source: WeightSource, layout: Layout | None, is_replayed: bool) -> tuple[str, ...]:
    """Return the tensors that the audit need not show. Any other that it lacks is a gap.

    One that the engine has under no known name is left to block replay, unless it is a matrix, which any engine holds.
    """
    if layout is None:
        return ()
    try:
        limits = source.audit_limits
    except ProbeFailure:  # The audit fails in the same way, and says so.
        return ()
    matrices = {*layout.projections, layout.embedding_tensor, layout.head_tensor}
    excused = limits.unreadable | (limits.unpaired - matrices if is_replayed else set())
    # An engine leaves out the tower's layers that the model does not read, and a tower that it is told not to load.
    return tuple(
        name for name in layout.expected if name in excused or (layout.is_in_tower(name) and name in limits.unpaired)
    )
