"""What only the tensors' values, or loading them, can show about a case's checkpoints."""

from llm_parity.checkpoints.inspection.codes import found
from llm_parity.checkpoints.inspection.tensors import inspect_finiteness
from llm_parity.records.finding import Finding
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.reference import Reference, computing


def not_finite_tensors(files: CaseFiles) -> list[Finding]:
    """For when the truth itself is not finite. Most checkpoints were searched before."""
    if any(finding.code == "tensor-not-finite" for finding in files.findings):
        return []
    others = (files.sources.original, files.sources.reference_adapter)
    with computing():
        return [finding for checkpoint in others if checkpoint for finding in inspect_finiteness(checkpoint)]


def made_up_or_skipped(files: CaseFiles, workload: Workload, reference: Reference) -> list[Finding]:
    """What transformers and PEFT did in silence, where inspecting could not see it."""
    known, findings = {finding.code for finding in files.findings}, []
    for variant in map(reference.variant, dict.fromkeys(request.adapter for request in workload.requests)):
        for name in variant.missing_tensors[:4]:
            text = f"{name} is in no weight file, so both sides make it up. Download or export the checkpoint again."
            findings.append(found("tensor-missing", text, name))
        if variant.skipped_keys and "adapter-key-unmatched" not in known:
            text = (
                f"PEFT skips {len(variant.skipped_keys)} of the adapter's keys, such as {variant.skipped_keys[0]}, so "
                "they have no effect. Check their prefix, and target_modules in adapter_config.json."
            )
            findings.append(found("adapter-key-unmatched", text, variant.skipped_keys[0]).but(mend=()))
    return findings
