"""What a second run in another mode adds: an eager one to a compiled engine's failure, an untapped one to a pass."""

from llm_parity.checkpoints.layout import is_within
from llm_parity.records.coverage import OTHER_EXPERTS
from llm_parity.records.finding import Finding, by_importance, error, info
from llm_parity.records.report import CaseResult

_NUMERIC = ("tokens", "logits", "layers", "gibberish")


def calls_for_eager_run(result: CaseResult) -> bool:
    """Return whether a compiled engine computed something wrong, and nothing explains that yet."""
    is_explained = result.checks.get("weights") == "failed" or any(finding.is_cause for finding in result.errors)
    return bool(result.engine.compiled) and _is_wrong(result) and not is_explained


def _is_wrong(result: CaseResult) -> bool:
    return any(result.checks.get(check) == "failed" for check in _NUMERIC)


def with_eager_run(compiled: CaseResult, eager: CaseResult) -> CaseResult:
    if not _is_wrong(eager):
        return _with(compiled, _needs_compiler(compiled) if eager.verdict == "pass" else _no_answer(eager))
    if eager.checks.get("layers") != "failed":
        return _with(compiled, info("layers", "eager-run", "The fault shows in eager mode too."))
    if compiled.first_fault and not is_within(eager.first_fault or "", compiled.first_fault):
        text = (
            f"An eager run fails too, but first in {eager.first_fault}. That may be another fault, of eager mode alone."
        )
        return _with(compiled, info("layers", "eager-run", text))
    where = f", where the compiled engine showed {compiled.first_fault}" if compiled.first_fault else ""
    note = info("layers", "eager-run", f"The fault shows in eager mode too, in {eager.first_fault}{where}.")
    taken = [finding for finding in eager.errors if finding.check == "layers" or finding.is_cause]
    kept = [finding for finding in compiled.findings if finding.check != "layers"]
    symptoms = [symptom for symptom in compiled.symptoms if symptom.check != "layers"]
    return compiled.but(
        first_fault=eager.first_fault,
        findings=tuple(by_importance([*taken, *kept, note])),
        symptoms=(*symptoms, *(symptom for symptom in eager.symptoms if symptom.check == "layers")),
        checks=compiled.checks | {"layers": "failed"},
    )


def with_untapped_run(tapped: CaseResult, untapped: CaseResult) -> CaseResult:
    """The untapped run is what is served, so the case passes only if that does."""
    if untapped.verdict == "pass":
        return _with(tapped, info("logits", "untapped-run", "The outputs pass without the taps too."))
    if (
        untapped.verdict == "inconclusive"
        and untapped.errors
        and all(OTHER_EXPERTS in finding.message for finding in untapped.errors)
    ):
        left = "Fused kernels, but for a gross fault: without the taps, the choice of experts is not seen."
        return tapped.but(coverage=tapped.coverage.but(not_covered=(*tapped.coverage.not_covered, left)))
    text = "The fault shows only without the taps, which split fused kernels. So it lies in one of those."
    causes = [error("logits", "needs-fusion", text).but(is_cause=True)] if _is_wrong(untapped) else []
    return tapped.but(
        verdict=untapped.verdict,
        findings=tuple(by_importance([*causes, *untapped.errors, *tapped.findings])),
        symptoms=untapped.symptoms,
        checks=tapped.checks | {name: state for name, state in untapped.checks.items() if state == "failed"},
    )


def _needs_compiler(compiled: CaseResult) -> Finding:
    where = f" It begins in {compiled.first_fault}." if compiled.first_fault else ""
    text = (
        f"The fault shows only when the engine is compiled: the same requests pass in eager mode.{where} "
        "Until it is fixed, serve in eager mode (vLLM: --enforce-eager)."
    )
    return error("layers" if compiled.first_fault else "logits", "needs-compiler", text).but(is_cause=True)


def _no_answer(eager: CaseResult) -> Finding:
    reason = f" {eager.cause.message}" if eager.cause else ""
    return info("layers", "eager-run", f"An eager run did not show whether the fault needs the compiler.{reason}")


def _with(result: CaseResult, finding: Finding) -> CaseResult:
    return result.but(findings=tuple(by_importance([finding, *result.findings])))
