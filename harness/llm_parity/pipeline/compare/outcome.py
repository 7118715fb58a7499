"""What holding a second engine against a first adds to the second's result."""

from dataclasses import dataclass

from llm_parity.checkpoints.layout import Layout
from llm_parity.checks.comparison import block_pairs, where_worse
from llm_parity.checks.limits import Limits
from llm_parity.measure.bitwise import first_difference
from llm_parity.pipeline.compare.pairs import Pair
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.records.coverage import Plan
from llm_parity.records.evidence import CaseComparison
from llm_parity.records.finding import FAILURES, Finding, by_importance, error
from llm_parity.records.measurements import Measurements
from llm_parity.records.pooling import Pooled
from llm_parity.records.report import CaseResult
from llm_parity.records.symptoms import symptom_of
from llm_parity.records.trace import Trace
from llm_parity.records.workload import Workload

_NOTHING = "One of the two engines gave nothing to compare. Its own findings say why."


@dataclass(frozen=True)
class Shown:
    """One run of an engine, as it was measured."""

    workload: Workload
    trace: Trace
    numbers: Measurements
    plan: Plan
    layout: Layout | None
    pooled: tuple[Pooled, ...] = ()

    @property
    def outputs(self) -> list[object]:
        """All that a user of its API gets."""
        return [answer.values for answer in self.pooled] or [
            (completion.token_ids, completion.top, completion.prompt_logprobs, completion.text)
            for completion in self.trace.completions
        ]


def with_comparison(
    result: CaseResult, pair: Pair, first: Shown | None, free: Shown | None, forced: Shown | None, limits: Limits
) -> CaseResult:
    result, comparison = (
        result.but(command=pair.command),
        CaseComparison(identical=False, first_case=case_id(pair.first), compared="nothing"),
    )
    if not first or not free or not forced:
        if result.verdict == "pass":
            result = _with(result, [error("comparison", "not-compared", _NOTHING)]).but(verdict="inconclusive")
        return result.but(evidence=result.evidence.but(comparison=comparison))
    taps = [tap for tap in first.plan.taps if tap in forced.plan.taps]
    depth, equal, module = first_difference(first.workload, first.trace, forced.trace, taps, first.layout)
    blocks = block_pairs(first.numbers, forced.numbers, limits) if first.trace.tokens == forced.trace.tokens else ()
    identical = equal and first.outputs == free.outputs
    comparison = comparison.but(identical=identical, first_difference=module, compared=depth, blocks=blocks)
    errors = [] if identical else where_worse(first.numbers, forced.numbers, limits)
    if pair.bitwise and not identical:
        text = "The two engines differ, and --bitwise allows no difference."
        errors.append(error("comparison", "not-identical", text, module))
    if errors and result.verdict not in FAILURES:
        result = result.but(verdict="diverged", first_fault=errors[0].where)
    return _with(result, errors).but(evidence=result.evidence.but(comparison=comparison))


def _with(result: CaseResult, findings: list[Finding]) -> CaseResult:
    symptoms = (*result.symptoms, *map(symptom_of, findings))
    return result.but(findings=tuple(by_importance([*result.findings, *findings])), symptoms=symptoms)
