"""Runs each pair of cases. Both are checked as usual, and then the second is held against the first."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from llm_parity.engines.protocol import EngineFailure, TraceRequest
from llm_parity.engines.registry import traits_of
from llm_parity.errors import InputError, SetupError
from llm_parity.measure.captures import measure_capture
from llm_parity.measure.pooling import measure_pooling
from llm_parity.measure.traces import measure
from llm_parity.pipeline.case import conclude_case, load_engine, record_case, references_of
from llm_parity.pipeline.compare.outcome import Shown, with_comparison
from llm_parity.pipeline.compare.pairs import Pair
from llm_parity.pipeline.outcomes import CASE_ERRORS, Finished, not_started
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.planning.prepare import PreparedCase, prepare
from llm_parity.pipeline.run import prepare_all
from llm_parity.pipeline.run_writer import RunWriter, require_writable
from llm_parity.pipeline.session import Session
from llm_parity.records.capture import Answers
from llm_parity.records.evidence import Comparison
from llm_parity.records.report import CaseResult, Report
from llm_parity.records.trace import Trace
from llm_parity.system import cache
from llm_parity.system.progress import Milestone


@dataclass(frozen=True)
class _Side:
    done: Finished
    shown: Shown | None = None
    """None where it gave nothing to compare."""


def run_pairs(
    session: Session, pairs: list[Pair], report: Report, out: Path, on_result: Callable[[CaseResult], None]
) -> Report:
    cases = [case for pair in pairs for case in (pair.first, pair.second)]
    require_writable(out, cases)
    prepared = prepare_all(session, cases)
    writer = RunWriter(report.but(pending=tuple(map(case_id, cases))), out, say=session.say)
    try:
        for pair in pairs:
            first, second = prepared[case_id(pair.first)], prepared[case_id(pair.second)]
            if isinstance(first, PreparedCase) and isinstance(second, PreparedCase):
                first, second = _within_reach_of_both(session, first, second)
            with cache.scratch() as first_folder, cache.scratch() as other, cache.scratch() as forced:
                session.say(Milestone(f"[first] {case_id(pair.first)}"))
                before = (
                    _Side(not_started(pair.first, first))
                    if isinstance(first, Exception)
                    else _run(session, first, first_folder)
                )
                on_result(writer.add(before.done.result, before.done.log))
                session.say(Milestone(f"[second] {case_id(pair.second)}"))
                if isinstance(second, Exception):
                    after, on_same_tokens = _Side(not_started(pair.second, second)), None
                else:
                    if workload := before.done.result.workload:
                        second = replace(second, workload=workload, conversation=None)
                    after = _run(session, second, other)
                    on_same_tokens = _forced(session, second, before.shown, after.shown, forced)
                sides = before.shown, after.shown, on_same_tokens
                result = with_comparison(after.done.result, pair, *sides, session.limits)
            on_result(writer.add(result, after.done.log))
            writer.update(comparison=_overall(writer.report))
    finally:
        writer.finish()
    return writer.report


def _within_reach_of_both(session: Session, *sides: PreparedCase) -> list[PreparedCase]:
    """Build the workload for the lesser engine. What a server can do is not known yet, so it counts as the least."""
    shared = sides[0].abilities & sides[1].abilities
    if not all(traits_of(side.case).forced_tokens for side in sides):
        shared -= {"token-ids", "known-context", "base-requests", "other-adapters", "truncation"}
    return [side if side.abilities == shared else prepare(side.case, session.say, abilities=shared) for side in sides]


def _run(session: Session, prepared: PreparedCase, folder: Path) -> _Side:
    try:
        capture = record_case(session, prepared, folder, fresh=True)
        done = Finished(conclude_case(session, prepared, capture), capture.log)
    except CASE_ERRORS as error:
        return _Side(not_started(prepared.case, error))
    if isinstance(capture.outcome, Answers) and done.result.coverage.positions_compared:
        with contextlib.suppress(InputError, SetupError):
            references = references_of(session, prepared, capture.kernels)
            plan, layout = capture.outcome.plan, prepared.files.sources.original.layout
            if capture.workload and capture.workload.pooling:
                of_texts = measure_pooling(capture, capture.outcome, references.fp32)
                trace, pooled = Trace([], of_texts.ranks), capture.outcome.pooled
                return _Side(done, Shown(capture.workload, trace, of_texts.numbers, plan, layout, pooled))
            measured = measure_capture(capture, capture.outcome, prepared.files, references, lambda text: None)
            tower = measured.images.blocks if measured.images else []
            numbers = replace(measured.numbers, blocks=[*tower, *measured.numbers.blocks])
            if plan.from_cache:  # Its scores are steps in its own error, and do not compare with another engine's.
                plan, numbers = plan.but(taps=()), replace(numbers, blocks=[])
            return _Side(done, Shown(measured.workload, measured.trace, numbers, plan, measured.layout))
    return _Side(done)


def _forced(
    session: Session, prepared: PreparedCase, first: Shown | None, second: Shown | None, folder: Path
) -> Shown | None:
    """Return the second engine on the first's tokens.

    Where it chose those by itself, or cannot be forced, its own run.
    """
    if (
        not first
        or not second
        or first.trace.tokens == second.trace.tokens
        or not traits_of(prepared.case).forced_tokens
    ):
        return second
    if not all(first.trace.tokens) or max(map(max, first.trace.tokens)) >= prepared.files.sources.original.vocab_size:
        return second
    session.say("Forcing the second engine onto the first's tokens")
    try:
        probes = TraceRequest(
            folder,
            [*second.plan.taps],
            [*second.plan.replayed],
            [*second.plan.without_logits],
            forced_tokens=first.trace.tokens,
        )
        trace = load_engine(session, prepared).trace(prepared.workload, probes, prepared.files.tokenizer)
        reference = references_of(session, prepared, second.plan.kernels).fp32
        numbers = measure(reference, prepared.workload, trace, probes.taps, lens=False)
        tower = [block for block in second.numbers.blocks if second.layout and second.layout.is_in_tower(block.name)]
        return replace(second, trace=trace, numbers=replace(numbers, blocks=[*tower, *numbers.blocks]))
    except (EngineFailure, InputError, SetupError):
        return None


def _overall(report: Report) -> Comparison:
    each = [case.evidence.comparison for case in report.cases if case.evidence.comparison]
    first = next((comparison.first_difference for comparison in each if comparison.first_difference), None)
    return Comparison(
        identical=not report.pending and all(comparison.identical for comparison in each), first_difference=first
    )
