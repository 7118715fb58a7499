"""A case's result in words: the same for the terminal, pytest, JUnit and Markdown."""

from collections import Counter
from collections.abc import Iterable

from llm_parity.records.coverage import LEVELS
from llm_parity.records.finding import Finding
from llm_parity.records.report import PLANTED, CaseResult, Report
from llm_parity.report.plain_text import one_line


def excuse(case: CaseResult) -> str:
    """Why its failure does not count, if it does not."""
    return "planted fault" if case.known_fault == PLANTED else "known fault" if case.known_fault else ""


def level_note(cases: Iterable[CaseResult]) -> str | None:
    """The lowest level at which any of these passed, unless that is the highest there is."""
    lowest = min((case.coverage.level for case in cases if case.verdict == "pass"), key=LEVELS.index, default="blocks")
    return None if lowest == "blocks" else f"level: {lowest}"


def label(case: CaseResult) -> str:
    """The verdict, with what limits it."""
    eager_only = "eager only" if case.eager_only and case.verdict == "pass" else None
    notes = ", ".join(filter(None, (excuse(case), level_note([case]), eager_only)))
    return f"{case.verdict} ({notes})" if notes else case.verdict


def figures(case: CaseResult) -> tuple[str, str, str]:
    """The positions compared, the absolute KL, and the share of greedy tokens that agree."""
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
    """What a reader should know beside the errors."""
    lines = [f"warning ({found.check}): {sentence(found)}" for found in case.findings if found.severity == "warning"]
    quiet = ("not-run", "pickled-weights", *(("path-taken",) if case.scenario == "plain" else ()))
    lines += [f"note: {sentence(f)}" for f in case.findings if f.severity == "info" and f.code not in quiet]
    reasons: dict[str, list[str]] = {}
    for finding in (finding for finding in case.findings if finding.reason):
        reasons.setdefault(f"{finding.reason}.", []).append(finding.check)
    lines += [one_line(f"not run ({', '.join(checks)}): {reason}") for reason, checks in reasons.items()]
    return comparison_lines(case) + lines + cost_lines(case)


def comparison_lines(case: CaseResult) -> list[str]:
    found = case.evidence.comparison
    if found is None or found.compared == "nothing":
        return ["The two engines were not compared."] if found else []
    if found.identical:
        seen = {"blocks": "every block's output", "logits": "their logits", "outputs": "all that their APIs gave"}
        return [f"The two engines are identical, bit for bit, in {seen[found.compared]}."]
    if not found.first_difference:
        return ["The two engines differ in their outputs. No module was seen to differ."]
    counts = Counter(block.nearer for block in found.blocks)
    return [
        one_line(f"The two engines first differ in {found.first_difference}."),
        f"Nearer the truth: the first in {counts['first']} modules, the second in {counts['second']}, "
        f"and neither in {counts[None]}.",
    ]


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


def diagnosis(case: CaseResult) -> str:
    lines = [f"{one_line(case.id)}: {label(case)}"]
    if case.first_fault:
        lines.append(f"first faulty module: {one_line(case.first_fault)}")
    lines += [f"error ({finding.check}): {sentence(finding)}" for finding in case.errors]
    if parting := case.evidence.parting:
        where = " (at a near-tie)" if parting.near_tie else ""
        lines.append(f"the texts part in request {parting.request}{where}, after {one_line(repr(parting.shared))}")
        lines += [f"  engine:    {one_line(repr(parting.engine))}", f"  reference: {one_line(repr(parting.reference))}"]
    elif case.verdict == "diverged" and case.metrics.get("token_agreement") == 1:
        lines.append("the greedy texts are the same on these prompts, so comparing text would miss this")
    lines += notes(case)
    if case.known_fault:
        lines.append(f"{excuse(case)}: {one_line(case.known_fault)}")
    return "\n  ".join([*lines, f"repeat with: {one_line(case.command)}"] if case.command else lines)


def tally(report: Report) -> str:
    counts = Counter(excuse(case) or case.verdict for case in report.cases)
    counts.update({"not run": len(report.pending), "left out": len(report.left_out)})
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "no cases"


def engine_line(case: CaseResult) -> str:
    engine = case.engine
    return one_line(f"{engine.name} {engine.version}" + (f" ({engine.build})" if engine.build else ""))


def stand_ins(report: Report) -> list[str]:
    pairs = dict.fromkeys((c.case.model, c.stand_in_for) for c in report.cases if c.stand_in_for)
    return [one_line(f"STAND-IN: {used} ran in place of {wanted}, which is untested.") for used, wanted in pairs]


def left_out(report: Report) -> list[str]:
    return [one_line(f"Left out: {item.case}: {item.reason}") for item in report.left_out]
