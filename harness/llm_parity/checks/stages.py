"""The stages of an encoder or a vision tower, each replayed on the engine's own input."""

from dataclasses import replace

from llm_parity.checks.block_scores import Scored, score_blocks
from llm_parity.checks.layers import finding_of, metrics_of
from llm_parity.checks.limits import Limits
from llm_parity.checks.result import CheckResult
from llm_parity.records.finding import error, listing
from llm_parity.records.measurements import Block
from llm_parity.records.symptoms import in_requests

_MOST_FINDINGS = 6


def score_stages(blocks: list[Block], limits: Limits) -> list[Scored]:
    """Score them. One whose rows bear no relation to the reference's counts only where the next is wrong too."""
    scored = score_blocks([replace(block, is_unrelated=False) for block in blocks], limits)
    kept: list[Scored] = []
    for block, item in zip(reversed(blocks), reversed(scored), strict=True):
        if not block.is_unrelated or not kept or kept[0].is_faulty:
            kept.insert(0, item)
    return kept


def check_stages(check: str, blocks: list[Block], limits: Limits) -> CheckResult:
    scored = score_stages(blocks, limits)
    faulty = [item for item in scored if item.is_faulty]
    findings = [finding_of(item).but(check=check) for item in faulty]
    symptoms = [
        in_requests(check, finding.code, item.faulty_requests, finding.where).but(module=finding.where)
        for item, finding in zip(faulty, findings, strict=True)
    ]
    if rest := findings[_MOST_FINDINGS:]:
        text = f"{len(rest)} later modules are faulty too: {listing(finding.where for finding in rest)}."
        findings = [*findings[:_MOST_FINDINGS], error(check, "more-blocks", text)]
    return CheckResult(check, findings, metrics_of(scored), symptoms=symptoms)
