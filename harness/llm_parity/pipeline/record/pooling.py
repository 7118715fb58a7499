"""Records a model that gives a vector or a score for each text."""

import contextlib
from pathlib import Path

from llm_parity.engines.protocol import LoadedEngine, PairingResult, ProbeFailure, TraceRequest, Traits
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.record.coverage_plan import MOST_TRACE_BYTES, excused_from_audit
from llm_parity.pipeline.record.recording import SEE_LOG, audit_into, notes_of, remedies_of
from llm_parity.records.capture import Answers
from llm_parity.records.coverage import NOT_ASKED, Gap, Plan
from llm_parity.system.progress import Say

_BYTES_OF_A_LAYER = 32
"""At most, for each element of a row."""


def record_pooling(
    prepared: PreparedCase, engine: LoadedEngine, traits: Traits, scope: Scope, folder: Path, say: Say
) -> Answers:
    plan, gaps = _plan(prepared, engine, scope)
    workload = prepared.workload
    say(f"Pooling {len(workload.pooling)} texts")
    with contextlib.ExitStack() as stack:
        if engine.taps and plan.taps:
            stack.enter_context(engine.taps.recording(workload, TraceRequest(folder, [*plan.taps])))
        pooled = engine.runner.pool(workload)
    if engine.weights and plan.weights:
        gaps += audit_into(folder, engine.weights, plan, [])
    return Answers(
        plan=plan,
        habits=engine.runner.behaviour,
        remedies=remedies_of(traits, prepared),
        completions=[],
        pooled=tuple(pooled),
        gaps=tuple(gaps),
        notes=tuple(notes_of(engine, traits, prepared)),
    )


def _plan(prepared: PreparedCase, engine: LoadedEngine, scope: Scope) -> tuple[Plan, list[Gap]]:
    layout, gaps = prepared.files.sources.original.layout, []
    pairing = PairingResult(why_not=NOT_ASKED if engine.taps else engine.why_no_taps)
    if layout and sum(prepared.workload.lengths) * layout.depth * layout.width * _BYTES_OF_A_LAYER > MOST_TRACE_BYTES:
        pairing = PairingResult(why_not=f"the rows of so many texts do not fit in {MOST_TRACE_BYTES >> 30} GB")
    elif engine.taps and scope.layers:
        try:
            pairing = engine.taps.pair_modules()
        except ProbeFailure as failure:
            pairing = PairingResult()
            gaps.append(Gap(check="layers", reason=f"the probes failed: {failure}", way_out=SEE_LOG))
    has_weights = engine.weights is not None and scope.weights
    plan = Plan(
        level="outputs" if pairing.why_not else "blocks",
        taps=tuple(pairing.taps),
        probes=engine.taps is not None,
        weights=has_weights,
        text=scope.text,
        explain=scope.explain,
        why_no_layers=pairing.why_not,
        why_no_weights=None
        if has_weights
        else NOT_ASKED
        if engine.weights
        else "this engine does not show its weights",
        unaudited=excused_from_audit(engine.weights, layout, True) if engine.weights and has_weights else (),
        context=engine.runner.context,
    )
    return plan, gaps
