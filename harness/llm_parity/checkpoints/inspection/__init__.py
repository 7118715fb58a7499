"""What a checkpoint's files say will go wrong in serving. Nothing here loads a model."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.find import BaseNotFoundError, find, find_base, require_weights
from llm_parity.checkpoints.inspection.adapters import inspect_adapter
from llm_parity.checkpoints.inspection.agreement import inspect_agreement
from llm_parity.checkpoints.inspection.codes import file_finding, repairable_at
from llm_parity.checkpoints.inspection.conversion import inspect_gguf
from llm_parity.checkpoints.inspection.files import inspect_encoding, inspect_files
from llm_parity.checkpoints.inspection.settings import inspect_settings
from llm_parity.checkpoints.inspection.tensors import inspect_tensors
from llm_parity.errors import InputError
from llm_parity.records.finding import Finding


def inspect_model(model: Checkpoint) -> list[Finding]:
    findings = [*inspect_encoding(model), *inspect_files(model), *inspect_tensors(model), *inspect_settings(model)]
    return repairable_at([*findings, *inspect_agreement(model)], model.source)


def inspect_pair(adapter: Checkpoint, base: Checkpoint | None) -> list[Finding]:
    options = ("--base", base.source) if base and base.source != adapter.config.get("base_model_name_or_path") else ()
    findings = repairable_at([*inspect_encoding(adapter), *inspect_adapter(adapter, base)], adapter.source, *options)
    if base is not None:
        text = f"This is an adapter, and its base is {base.source}."
        if all(finding.code in ("adapter-rank", "data-not-read", "layout-unknown") for finding in findings):
            text += " Serve the base and name the adapter beside it."
        findings.insert(0, file_finding("adapter-folder", text))
    return findings


def inspect(source: str, base: str | None = None, revision: str | None = None) -> list[Finding]:
    checkpoint = find(source, revision, weights=False)
    if checkpoint.gguf:
        if base is None:
            raise InputError("A GGUF file is inspected against its original. Name that with --base.")
        return list(inspect_gguf(checkpoint, find(base, weights=False)))
    try:
        if not checkpoint.weight_files and not checkpoint.index_file:
            require_weights(checkpoint)
        if not checkpoint.is_adapter:
            return inspect_model(checkpoint)
        try:
            return inspect_pair(checkpoint, find_base(checkpoint, base, weights=False))
        except BaseNotFoundError as error:
            return [file_finding("base-not-found", str(error)), *inspect_pair(checkpoint, None)]
    except InputError as error:
        return [file_finding("file-unreadable", str(error))]
