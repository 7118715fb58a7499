"""The first step: a loaded engine runs a case, and all that it does is kept. No reference is needed."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from llm_parity.engines.protocol import EngineFailure, LoadedEngine, ProbeFailure, TraceRequest, Traits, WeightSource
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.record.coverage_plan import plan_for, probes_weights
from llm_parity.pipeline.record.text_query import text_query_for
from llm_parity.records import internals
from llm_parity.records.capture import Answers, Failure
from llm_parity.records.coverage import Gap, Plan
from llm_parity.records.finding import FAILURES
from llm_parity.records.trace import Remedies
from llm_parity.system import cache, secrets
from llm_parity.system.progress import Say

_NEAR_POSITIONS, _FAR_POSITIONS = 64, 24
SEE_LOG = "The engine's log has more."


def record(
    prepared: PreparedCase, engine: LoadedEngine, traits: Traits, scope: Scope, folder: Path, say: Say
) -> Answers:
    """Plan the case, and run it. Rows and weight probes go into `folder`."""
    workload, tokenizer, runner = prepared.workload, prepared.files.tokenizer, engine.runner
    plan, gaps = plan_for(prepared, engine, traits, scope, shutil.disk_usage(folder).free)
    say(f"Generating for {len(workload.requests)} requests")
    probes = TraceRequest(folder, [*plan.taps], [*plan.replayed], [*plan.without_logits], tower=plan.tower)
    completions = engine.trace(workload, probes, tokenizer).completions
    if not engine.taps and not any(runner.behaviour.gives_logprobs(request.sampling) for request in workload.requests):
        plan = plan.but(level="text")  # A server has no handshake: only its replies show that it gives text alone.
    # A server may refuse tools unless it was started for them, which is no fault.
    query = (
        text_query_for(prepared.case.text_prompts, tokenizer, prepared.context, not traits.is_server)
        if plan.text
        else None
    )
    if query and not traits.takes_api_chats:
        query = replace(query, chats=list(map(tokenizer.for_template, query.chats)))
    reply = runner.text(query) if query else None
    api = None
    if engine.api and workload.api and scope.api:
        say("Asking the API")
        api = engine.api.ask_api(workload.api)
    if engine.weights and probes_weights(plan, scope):
        lengths = [len(workload.requests[at].token_ids) + len(completions[at].token_ids) for at in plan.replayed]
        gaps += audit_into(folder, engine.weights, plan, _rotary_positions(max([2, *lengths]) - 2, prepared.context))
    notes = notes_of(engine, traits, prepared)
    if plan.probes and plan.without_logits:
        notes.append(
            f"The logits of {len(plan.without_logits)} requests had no room, so their top tokens were compared."
        )
    return Answers(
        plan=plan,
        habits=runner.behaviour,
        remedies=remedies_of(traits, prepared),
        completions=completions,
        text_query=query,
        text_reply=reply,
        gaps=tuple(gaps),
        notes=tuple(notes),
        reload=runner.reload,
        api=api,
    )


def audit_into(folder: Path, weights: WeightSource, plan: Plan, positions: list[int]) -> list[Gap]:
    try:
        audit = weights.audit(positions)
    except (ProbeFailure, EngineFailure) as failure:  # It ran the case, so our probe is what ended it.
        reason = f"the probe of the weights failed: {secrets.scrub_engine_output(str(failure)).rstrip('.')}"
        return [Gap(check="weights", reason=reason, way_out=SEE_LOG)]
    internals.save(audit.internals, folder)
    reasons = (secrets.scrub_engine_output(text).rstrip(".") for text in audit.failures[:1])
    return [Gap(check="weights" if plan.weights else "layers", reason=reason, way_out=SEE_LOG) for reason in reasons]


def notes_of(engine: LoadedEngine, traits: Traits, prepared: PreparedCase) -> list[str]:
    is_assumed = "assumed_dtype" in engine.runner.identity.settings and not traits.dtype and not engine.taps
    assumed = f"A server does not tell its dtype, so {prepared.case.dtype} was assumed. Set it with --dtype."
    return [*([assumed] if is_assumed else []), *engine.runner.notes]


def remedies_of(traits: Traits, prepared: PreparedCase) -> Remedies:
    tokenizer = prepared.files.tokenizer
    values = {"folder": tokenizer.owner.source, "stops": sorted(tokenizer.stop_tokens)}
    return Remedies(**{name: text.format(**values) for name, text in vars(traits.remedies).items()})


def _rotary_positions(last_used: int, context: int) -> list[int]:
    """Return positions over the whole context. Most are among those of the requests, where rounding hides least."""
    near = np.linspace(0, last_used, _NEAR_POSITIONS)
    far = np.linspace(last_used, max(last_used, context - 1), _FAR_POSITIONS)
    return sorted({*near.astype(int).tolist(), *far.astype(int).tolist()})


def failure_of(error: Exception) -> Failure:
    """Turn an error into a failure. It is the engine's only where the harness's own part is sound."""
    message = secrets.scrub(str(error))
    if not isinstance(error, EngineFailure):
        return Failure(verdict="inconclusive", message=cache.full_disk() or message)
    if error.verdict in FAILURES and (problem := cache.full_disk()):
        return Failure(verdict="inconclusive", message=f"{problem} {message}")
    return Failure(verdict=error.verdict, message=message, ending=error.ending)
