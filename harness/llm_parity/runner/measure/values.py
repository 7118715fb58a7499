"""What only the tensors' values, or loading them, can show about a case's checkpoints."""

from llm_parity.checkpoints.inspection.codes import found
from llm_parity.checkpoints.inspection.conversion import inspect_values
from llm_parity.checkpoints.inspection.tensors import inspect_finiteness
from llm_parity.checkpoints.skeleton import load_config
from llm_parity.records.case import Workload
from llm_parity.records.finding import Finding, listing
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.runner.measure.reference_plan import ReferencePlan
from llm_parity.runner.planning.files import CaseFiles

_NOT_ARITHMETIC = {"_name_or_path", "transformers_version", "dtype", "use_cache", "quantization_config", "auto_map"}


def compare_copy(files: CaseFiles, plan: ReferencePlan) -> list[Finding]:
    """A converted or merged model, against its original."""
    sources, original = files.sources, files.sources.original
    merged = sources.reference_adapter is not None and not sources.adapters
    is_copy = merged or original.fingerprint != sources.model.fingerprint
    if not is_copy or files.engine_model.gguf or files.reference_has_adapter_merged or plan.bases_differ:
        return []
    with computing():
        findings = inspect_values(plan.truth.engine_weights, plan.original, original)
    return [*findings, *_config_differences(files, plan.truth.trust_remote_code)]


def _config_differences(files: CaseFiles, trust: bool) -> list[Finding]:
    copy, original = (load_config(model, trust).to_dict() for model in (files.engine_model, files.sources.original))
    names = sorted(name for name in (copy.keys() & original.keys()) - _NOT_ARITHMETIC if copy[name] != original[name])
    if not names:
        return []
    shown = listing(f"{name} is {copy[name]!r}, not {original[name]!r}" for name in names)
    return [found("config-differs", f"The copy's config.json is not the original's: {shown}.", names[0])]


def not_finite_tensors(files: CaseFiles) -> list[Finding]:
    """For when the truth itself is not finite. The user's adapters were inspected before."""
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
            findings.append(found("adapter-key-unmatched", text, variant.skipped_keys[0]))
    return findings
