"""A case's result in words: the same for the terminal, pytest, JUnit and Markdown."""

import re
from collections import Counter
from collections.abc import Iterable

from llm_parity.records.coverage import LEVELS
from llm_parity.records.finding import FAILURES, Finding, listing
from llm_parity.records.known_faults import KNOWN_BUG
from llm_parity.records.report import PLANTED, CaseResult, Report, Whose
from llm_parity.report.plain_text import one_line

_MEANINGS = {
    "layers": "The engine computes {} wrongly",
    "weights": "The engine does not compute with the right {}",
    "images": "The engine computes {} wrongly",
    "pooling": "",
    "comparison": "The second engine is off in {}",
    "tokens": "",
    "logits": "",
    "layer-logits": "The engine's hidden state is wrong after {}",
}
_WHOSE: dict[Whose, str] = {
    "files": "The fault is in the model's files.",
    "settings": "The fault is in the settings that it is served with.",
    "engine": "The fault is the engine's.",
    "engine-or-settings": "The fault is the engine's, or that of its settings.",
}
_BEYOND_NOISE = 1.5


def excuse(case: CaseResult) -> str:
    """Return why its failure does not count, if it does not."""
    return "planted fault" if case.known_fault == PLANTED else "known fault" if case.known_fault else ""


def level_note(cases: Iterable[CaseResult]) -> str | None:
    """Return the lowest level at which any of these passed, unless that is the highest there is."""
    lowest = min((case.coverage.level for case in cases if case.verdict == "pass"), key=LEVELS.index, default="blocks")
    return None if lowest == "blocks" else f"level: {lowest}"


def label(case: CaseResult) -> str:
    """Return the verdict, with what limits it."""
    eager_only = "eager only" if case.eager_only and case.verdict == "pass" else None
    notes = ", ".join(filter(None, (excuse(case), level_note([case]), eager_only)))
    return f"{case.verdict} ({notes})" if notes else case.verdict


def figures(case: CaseResult) -> tuple[str, str, str]:
    """Return the positions compared, the absolute KL, and the share of greedy tokens that agree."""
    coverage, kl, agreement = case.coverage, case.metrics.get("kl"), case.metrics.get("token_agreement")
    return (
        "–" if coverage.positions_asked is None else f"{coverage.positions_compared}/{coverage.positions_asked}",
        "–" if kl is None else f"{kl:.2g}",
        "–" if agreement is None else f"{agreement:.0%}",
    )


def coverage_line(case: CaseResult) -> str:
    named = zip(("positions", "KL", "tokens agree"), figures(case), strict=True)
    return "; ".join([f"level: {case.coverage.level}", *(f"{name}: {value}" for name, value in named if value != "–")])


def sentence(finding: Finding) -> str:
    place = f"{finding.where}: " if finding.where and finding.where not in finding.message else ""
    return one_line(place + finding.message)


def checks_not_run(case: CaseResult) -> list[str]:
    return [name for name, state in case.checks.items() if state == "not-run"]


def notes(case: CaseResult) -> list[str]:
    """Return what a reader should know beside the errors."""
    return comparison_lines(case) + remarks(case) + cost_lines(case)


def remarks(case: CaseResult) -> list[str]:
    cause = case.cause
    warnings = [finding for finding in case.findings if finding.severity == "warning" and finding != cause]
    lines = [f"warning ({finding.check}): {sentence(finding)}" for finding in warnings]
    quiet = (
        "not-run",
        "pickled-weights",
        KNOWN_BUG,
        *(("path-taken",) if case.scenario in ("plain", "standard") else ()),
    )
    lines += [f"note: {sentence(f)}" for f in case.findings if f.severity == "info" and f.code not in quiet]
    reasons: dict[str, list[str]] = {}
    for finding in (finding for finding in case.findings if finding.reason):
        reasons.setdefault(f"{finding.reason}.", []).append(finding.check)
    lines += [one_line(f"not run ({', '.join(checks)}): {reason}") for reason, checks in reasons.items()]
    return lines


def comparison_lines(case: CaseResult) -> list[str]:
    comparison = case.evidence.comparison
    if comparison is None or comparison.compared == "nothing":
        return ["The two engines were not compared."] if comparison else []
    if comparison.identical:
        seen = {"blocks": "every block's output", "logits": "their logits", "outputs": "all that their APIs gave"}
        return [f"The two engines are identical, bit for bit, in {seen[comparison.compared]}."]
    if not comparison.first_difference:
        return ["The two engines differ in their outputs. No module was seen to differ."]
    named = {finding.where for finding in case.errors if finding.code == "worse-than-first"}
    worse = {
        "first": [block.name for block in comparison.blocks if block.first > _BEYOND_NOISE * max(block.second, 1)],
        "second": [
            block.name
            for block in comparison.blocks
            if block.name in named or block.second > _BEYOND_NOISE * max(block.first, 1)
        ],
    }
    lines = [f"The {side} engine is worse beyond noise in {listing(names)}." for side, names in worse.items() if names]
    lines = lines or ["In no module is either further from the FP32 reference than noise explains."]
    return list(map(one_line, (f"The two engines first differ in {comparison.first_difference}.", *lines)))


def cost_lines(case: CaseResult) -> list[str]:
    if (cost := case.evidence.quantisation) is None:
        return []

    def shown(name: str, form: str) -> str:
        ends = [format(end, form) for end in cost.intervals.get(name, ())]
        return format(getattr(cost, name), form) + (f" ({' to '.join(ends)})" if ends else "")

    line = f"quantising cost: KL {shown('kl', '.2g')} from the unquantised model; "
    line += f"{shown('agreement', '.0%')} of top tokens kept"
    line += "" if cost.perplexity_change is None else f"; perplexity {shown('perplexity_change', '+.1%')}"
    line += f"; on {cost.tokens:,} tokens{', with intervals of 95%' if cost.intervals else ''}" if cost.tokens else ""
    losses = ", ".join(f"{name} {error:.1%}" for name, error in cost.losses.items())
    return [line, one_line(f"blocks that lose most, as a share of the stream: {losses}")] if losses else [line]


def cause_text(case: CaseResult) -> str:
    """Return the cause in plain words.

    A finding that is only a measurement gets a sentence in front, which says what it means.
    """
    cause = case.cause
    if cause is None:
        return ""
    if cause.is_cause or cause.check not in _MEANINGS:
        return sentence(cause)
    if _MEANINGS[cause.check] and cause.where and cause.where not in cause.message:
        return one_line(f"{_MEANINGS[cause.check].format(cause.where)}: {cause.message}")
    if _MEANINGS[cause.check] or cause.code == "logprobs-missing":
        return sentence(cause)
    return f"The engine's output differs from transformers' by more than rounding explains. {sentence(cause)}"


def next_step(case: CaseResult) -> str:
    return one_line(case.next_step)


def cause_and_whose(case: CaseResult) -> str:
    return " ".join(filter(None, (cause_text(case), case.whose and _WHOSE[case.whose])))


def known_bug(case: CaseResult) -> str:
    """A failure that the user's own file of known faults excuses needs no such hint."""
    notes = (finding for finding in case.findings if finding.code == KNOWN_BUG and not case.known_fault)
    return next((f"This looks like a known bug of {case.engine.name}. {sentence(note)}" for note in notes), "")


def symptoms(case: CaseResult) -> list[str]:
    """Return the other errors, with one line for each kind."""
    kinds: dict[str, list[Finding]] = {}
    cause = case.cause
    for finding in (finding for finding in case.errors if finding != cause):
        kinds.setdefault(finding.code, []).append(finding)
    lines = []
    for first, *others in kinds.values():
        places = [other.where for other in others if other.where]
        more = f" Also: {listing(places)}." if places else f" {len(others)} more are like it." if others else ""
        lines.append(one_line(f"error ({first.check}): {sentence(first)}{more}"))
    return lines


def evidence_lines(case: CaseResult) -> list[str]:
    lines = [f"first faulty module: {one_line(case.first_fault)}"] if case.first_fault else []
    lines += symptoms(case)
    if (parting := case.evidence.parting) and not parting.near_tie:  # A healthy engine's texts part there too.
        lines.append(f"the texts part in request {parting.request}, after {one_line(repr(parting.shared))}")
        lines += [f"  engine:    {one_line(repr(parting.engine))}", f"  reference: {one_line(repr(parting.reference))}"]
    elif (
        case.verdict == "diverged"
        and case.metrics.get("token_agreement") == 1
        and case.checks.get("layers") == "failed"
    ):
        lines.append("the greedy texts are the same on these prompts, so comparing text would miss this")
    lines += notes(case)
    if case.known_fault:
        lines.append(f"{excuse(case)}: {one_line(case.known_fault)}")
    if case.command and one_line(case.command) != next_step(case):
        lines.append(f"repeat with: {one_line(case.command)}")
    return lines


def diagnosis(case: CaseResult) -> str:
    """Return the cause, then one command, then the evidence."""
    label_of_cause = "Cause" if case.verdict in FAILURES else "No judgement"
    lead = [f"{label_of_cause}: {cause_and_whose(case)}"] if case.cause else []
    lead += [f"Next: {next_step(case)}"] if next_step(case) else []
    lead += filter(None, [known_bug(case)])
    return "\n".join([*lead, "\n  ".join([f"{one_line(case.id)}: {label(case)}", *evidence_lines(case)])])


def warned_pass(case: CaseResult) -> str | None:
    """Return the warning for a pass whose files still have something to fix."""
    warning = next((finding for finding in case.findings if finding.mend and finding.severity == "warning"), None)
    return f"Warning: {sentence(warning)}\nNext: {next_step(case)}" if warning and case.next_step else None


def tally(report: Report) -> str:
    counts = Counter(excuse(case) or case.verdict for case in report.cases)
    counts.update({"not run": len(report.pending), "left out": len(report.left_out)})
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "no cases"


def engine_line(case: CaseResult) -> str:
    engine = case.engine
    return one_line(
        f"{engine.name} {version_of(engine.version, engine.commit)}" + (f" ({engine.build})" if engine.build else "")
    )


def version_of(version: str, commit: str | None) -> str:
    """Return the version with its commit. Builds between releases have one version."""
    return f"{version} at {commit[:9]}" if commit else version


def baseline_name(report: Report) -> str:
    """Name the baseline. Reports of the first release kept only its id, which begins with its time."""
    when = re.sub(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)\d\d-\w+", r"\1-\2-\3 \4:\5 UTC", report.baseline or "")
    return report.baseline_title or f"the run of {when}"


def stand_ins(report: Report) -> list[str]:
    pairs = dict.fromkeys((c.case.model, c.stand_in_for) for c in report.cases if c.stand_in_for)
    return [one_line(f"STAND-IN: {used} ran in place of {wanted}, which is untested.") for used, wanted in pairs]


def left_out(report: Report) -> list[str]:
    return [one_line(f"Left out: {item.case}: {item.reason}") for item in report.left_out]
