"""Finds the very checkpoints that a capture was made with, on whatever machine it is judged."""

from collections.abc import Sequence

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint, in_folder
from llm_parity.checkpoints.find import find, require_weights
from llm_parity.checkpoints.sources import Sources
from llm_parity.errors import InputError
from llm_parity.records import capture_folder
from llm_parity.records.capture import Capture
from llm_parity.records.case import DTYPES
from llm_parity.records.finding import listing
from llm_parity.records.identity import files_that_differ
from llm_parity.records.report import Provenance
from llm_parity.reference.case_files import CaseFiles, reference_tokenizer
from llm_parity.system.progress import Say


def require_all_used(captures: list[Capture], named: Sequence[Checkpoint]) -> None:
    recorded = [provenance for capture in captures for provenance in capture.checkpoints]
    for checkpoint in named:
        if recorded and all(checkpoint.hashes != provenance.files for provenance in recorded):
            raise _other_hashes(
                checkpoint, min(recorded, key=lambda provenance: len(_differences(provenance, checkpoint)))
            )


def files_of(capture: Capture, named: Sequence[Checkpoint], trust_remote_code: bool, say: Say) -> CaseFiles:
    """Find a capture's checkpoints: among those that are `named`, or else where they were."""
    case = capture.case
    by_role: dict[str, list[Checkpoint]] = {"model": [], "adapter": [], "reference": [], "reference adapter": []}
    for recorded in capture.checkpoints:
        if recorded.role in by_role:
            by_role[recorded.role].append(_among(named, recorded) or _where_it_was(recorded))
    known = {case.format, case.reference_format or "as-is"} <= formats.FORMATS.keys() and case.dtype in DTYPES
    if not by_role["model"] or not known:
        raise InputError(f"{capture.folder} names no model, or a format that this release lacks. Upgrade llm-parity.")
    sources = Sources(
        model=by_role["model"][0],
        adapters=tuple(by_role["adapter"]),
        named_an_adapter=len(by_role["adapter"]) > len(case.adapters),
        reference_model=next(iter(by_role["reference"]), None),
        reference_adapter=next(iter(by_role["reference adapter"]), None),
    )
    if case.trust_remote_code and not trust_remote_code and any(map(_has_own_code, sources.all)):
        raise InputError(
            "It was recorded with the checkpoint's own Python code. Allow that here with --trust-remote-code."
        )
    trust = case.trust_remote_code and trust_remote_code
    sources = sources.trusted() if trust else sources
    tokenizer = reference_tokenizer(sources, trust)
    seeded = map(in_folder, sorted((capture.folder / capture_folder.ADAPTERS).glob("[0-9]")))
    model = _engine_model(capture, sources.model, named, say)
    return CaseFiles.inspected(sources, model, (*sources.adapters, *seeded), tokenizer)


def _has_own_code(checkpoint: Checkpoint) -> bool:
    return any("auto_map" in checkpoint.json(name) for name in ("config.json", "tokenizer_config.json"))


def _among(named: Sequence[Checkpoint], recorded: Provenance) -> Checkpoint | None:
    return next((checkpoint for checkpoint in named if checkpoint.hashes == recorded.files), None)


def _where_it_was(recorded: Provenance) -> Checkpoint:
    try:
        checkpoint = require_weights(find(recorded.source, recorded.revision))
    except InputError as error:
        raise InputError(f"The capture's {recorded.role} is not here. {error} Name a copy with --model.") from None
    if checkpoint.hashes != recorded.files:
        raise _other_hashes(checkpoint, recorded)
    return checkpoint


def _engine_model(capture: Capture, model: Checkpoint, named: Sequence[Checkpoint], say: Say) -> Checkpoint:
    recorded = next((provenance for provenance in capture.checkpoints if provenance.role == "derived"), None)
    if recorded is None:
        return model
    derived = _among(named, recorded) or formats.derive(capture.case.format, model, say)
    # Other files with the same tensors will do. Quantising may round otherwise on this machine.
    weights = [name for name in _differences(recorded, derived) if name not in derived.small_files]
    if weights and formats.FORMATS[capture.case.format].quantises:
        raise InputError(
            f"Deriving {capture.case.format} gives other values here than where the capture was made. "
            f"Copy {recorded.source} from there, and name it with another --model."
        )
    return derived


def _differences(recorded: Provenance, checkpoint: Checkpoint) -> list[str]:
    return files_that_differ(recorded.files, checkpoint.hashes)


def _other_hashes(checkpoint: Checkpoint, recorded: Provenance) -> InputError:
    return InputError(
        f"{checkpoint.source} is not the {recorded.role} that was recorded: the hashes of "
        f"{listing(_differences(recorded, checkpoint))} differ. Name the recorded one with --model, or record again."
    )
