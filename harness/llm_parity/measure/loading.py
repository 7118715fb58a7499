"""What only the tensors' values, or loading them, can show about a case's checkpoints."""

from dataclasses import dataclass

from llm_parity.checkpoints.inspection.tensors import inspect_finiteness
from llm_parity.records.finding import Finding
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.reference import Reference, computing


@dataclass(frozen=True)
class LoadReport:
    """What transformers and PEFT did in silence, for the base or for one adapter."""

    made_up_tensors: list[str]
    skipped_keys: list[str]


def load_reports(workload: Workload, reference: Reference) -> list[LoadReport]:
    variants = map(reference.variant, dict.fromkeys(request.adapter for request in workload.requests))
    return [LoadReport([*variant.missing_tensors], [*variant.skipped_keys]) for variant in variants]


def not_finite_tensors(files: CaseFiles) -> list[Finding]:
    """Search the reference's own checkpoints, unless inspection has found such a tensor already."""
    if any(finding.code == "tensor-not-finite" for finding in files.findings):
        return []
    others = (files.sources.original, files.sources.reference_adapter)
    with computing():
        return [finding for checkpoint in others if checkpoint for finding in inspect_finiteness(checkpoint)]
