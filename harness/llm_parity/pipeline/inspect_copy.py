"""`parity inspect --base`, for a full model: is it a true copy of that original?"""

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.checks.copies import check_copy
from llm_parity.errors import InputError, SetupError
from llm_parity.measure.copies import measure_copy
from llm_parity.records.finding import Finding


def copy_findings(path: str, base: str, revision: str | None, inspected: list[Finding]) -> list[Finding]:
    """Compare a full model with its original. Adapters and GGUF files have been held against `base` already."""
    copy = find(path, revision, weights=False)
    if copy.gguf or copy.is_adapter or any(finding.code == "file-unreadable" for finding in inspected):
        return []
    if not copy.has_data or copy.unknown_quantisation:
        reason = "Its quantisation is not known" if copy.has_data else "Its weights were not downloaded"
        return [file_finding("data-not-read", f"{reason}, so no tensor was compared with the original's.")]
    original = find(base)
    if original.gguf or original.is_adapter:
        raise InputError(f"--base {base} is no full model. Name the model that {path} was made from.")
    try:
        findings, _ = check_copy(measure_copy(copy, original))
    except SetupError as error:
        return [file_finding("data-not-read", f"It was not compared with the original. {error}")]
    return findings
