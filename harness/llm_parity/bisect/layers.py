"""Proves the blame: with the reference's output in place of a module's, the divergence must go."""

from collections.abc import Callable
from dataclasses import replace

from llm_parity.checks.block_scores import score_blocks
from llm_parity.checks.logits import check_logits
from llm_parity.engines.protocol import TraceRequest
from llm_parity.measure.outputs import write_outputs
from llm_parity.measure.traces import measure
from llm_parity.pipeline.case import load_engine, prepare_case, references_of
from llm_parity.pipeline.explain.within_block import narrow
from llm_parity.pipeline.record.kernel_arithmetic import kernels_of
from llm_parity.pipeline.session import Session
from llm_parity.records.bisection import Blame
from llm_parity.records.case import Case
from llm_parity.records.trace import Trace
from llm_parity.system import cache
from llm_parity.system.progress import Milestone

_ONE_BY_ONE = 4  # Of more faulty modules, the first is replaced alone and then all the rest together.


def prove(session: Session, case: Case, first: str, require_time: Callable[[], None]) -> list[Blame]:
    prepared = prepare_case(session, case)
    engine = load_engine(session, prepared)
    assert engine.taps is not None and engine.weights is not None
    model, config, tokenizer = prepared.files.engine_model, prepared.config, prepared.files.tokenizer
    kernels = None
    if config.has_quantised_kernels(model):
        kernels = kernels_of(engine.weights, model, config.inflight_scheme(model))
    reference = references_of(session, prepared, kernels).fp32
    workload, fit, layout = prepared.workload, engine.taps.pair_modules(), reference.spec.layout
    assert layout is not None
    taps, order = fit.taps, [tap.module for tap in fit.taps if tap.part == "output"]

    def run(replaced: list[str], earlier: Trace | None) -> tuple[Trace, list[str], float | None, bool]:
        """Return the modules that are still faulty, and whether the logits are within noise."""
        require_time()
        with cache.scratch() as folder:
            probes = TraceRequest(folder, taps)
            if earlier is not None:
                # The engine decodes its earlier tokens again, so that the reference's rows fit them.
                write_outputs(reference, workload, earlier.completions, taps, replaced, folder / "outputs.safetensors")
                probes = replace(probes, forced_tokens=earlier.tokens, replacements=folder / "outputs.safetensors")
            trace = engine.trace(workload, probes, tokenizer)
            measured = measure(reference, workload, trace, taps, lens=False)
        faulty = {layout.block_of(s.block.name) for s in score_blocks(measured.blocks, session.limits) if s.is_faulty}
        logits = check_logits(measured, session.limits)
        whole = bool(measured.blocks) and not measured.unreplayed and not measured.gaps
        clean = logits.state == "passed" and whole and all(position.finite for position in measured.positions)
        return trace, layout.in_order(faulty - set(replaced), order), logits.metrics.get("logprob_score"), clean

    trace, faulty, score, clean = run([], None)
    showed, faulty = not clean, faulty or [first]
    blames: list[Blame] = []
    singly = _ONE_BY_ONE if len(faulty) <= _ONE_BY_ONE else 1
    while faulty and layout.head not in faulty[:1]:
        modules = faulty[:1] if len(blames) < singly else [name for name in faulty if name != layout.head]
        others = " and of the rest" if len(modules) > 1 else ""
        session.say(Milestone(f"[layers] Replacing the output of {modules[0]}{others}"))
        parts = (
            narrow(engine, reference, workload, tokenizer, modules[0], session.limits) if len(blames) < singly else []
        )
        _, faulty, after, clean = run([*(blame.module for blame in blames), *modules], trace)
        words = tuple(part.message for part in parts)
        blames += [Blame(module=m, proved=False, parts=words, score_before=score, score_after=after) for m in modules]
        score = after
    # The head comes last, and has nothing after it: replaying it is the proof.
    if layout.head in faulty:
        blames.append(Blame(module=layout.head, proved=False, score_before=score))
    proved = showed and (clean or layout.head in faulty)
    return [
        blame.but(proved=proved, showed_in_logits=showed, engine_module=fit.modules.get(blame.module))
        for blame in blames
    ]
