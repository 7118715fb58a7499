"""The text set-up, for `parity inspect`. It is remembered, since importing transformers takes seconds."""

import contextlib
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.find import find, find_base
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.errors import InputError
from llm_parity.records.finding import Finding
from llm_parity.system import cache
from llm_parity.system.files import write_whole

_UNREADABLE = ("file-unreadable", "config-encoding", "base-not-found")
_CODE = [Path(__file__).parents[1] / "reference" / name for name in ("text_setup.py", "tokenizer.py")]
_FINDINGS = TypeAdapter(list[Finding])


def text_findings(source: str, base: str | None, revision: str | None, inspected: list[Finding]) -> list[Finding]:
    named = find(source, revision, weights=False)
    if named.gguf or any(finding.code in _UNREADABLE for finding in inspected) or not named.has_tokenizer:
        return []
    model = find_base(named, base, weights=False) if named.is_adapter else named
    files = [*_CODE, *(checkpoint.folder / name for checkpoint in (named, model) for name in checkpoint.small_files)]
    key = cache.digest("text", named.source, version("transformers"), {str(f): cache.file_sha256(f) for f in files})
    path = cache.area("layouts") / key
    with contextlib.suppress(OSError, ValueError):
        return _FINDINGS.validate_json(path.read_bytes())
    findings = _tried(model, named if named.is_adapter else None)
    with contextlib.suppress(InputError, OSError):
        write_whole(path, _FINDINGS.dump_json(findings))
    return findings


def _tried(model: Checkpoint, adapter: Checkpoint | None) -> list[Finding]:
    """Load the tokenizer, and inspect it. A tokenizer that needs the checkpoint's own code is not loaded."""
    from llm_parity.reference.text_setup import inspect_text_setup
    from llm_parity.reference.tokenizer import ReferenceTokenizer

    try:
        return inspect_text_setup(ReferenceTokenizer(model, adapter, False))
    except InputError as error:
        return [file_finding("data-not-read", f"The tokenizer was not tried. {error}")]
