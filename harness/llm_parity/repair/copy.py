"""Chooses the repair, and puts the copy in place only once it is whole and verified."""

import math
from dataclasses import replace
from pathlib import Path

from llm_parity.checkpoints import formats, wrapped
from llm_parity.checkpoints.adapter_settings import why_unmergeable
from llm_parity.checkpoints.checkpoint import Checkpoint, in_folder
from llm_parity.checkpoints.find import find, find_base, require_weights
from llm_parity.checkpoints.inspection import inspect_model, inspect_pair
from llm_parity.checkpoints.inspection.codes import CODES
from llm_parity.checkpoints.inspection.files import inspect_encoding
from llm_parity.checkpoints.inspection.saving import ungathered
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.errors import InputError, choose
from llm_parity.pipeline.run_writer import require_outside
from llm_parity.records.finding import errors_in
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.reference.text_setup import inspect_text_setup
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.repair import adapter as adapters
from llm_parity.repair.merge import write_merged
from llm_parity.repair.model import without_stale_quantisation, write_repaired
from llm_parity.repair.outcome import RefusedError, Repaired
from llm_parity.repair.peft_state import split_state
from llm_parity.repair.text import repair_text
from llm_parity.repair.verify import verify
from llm_parity.system import cache
from llm_parity.system.processes import temporary_folder
from llm_parity.system.progress import Say

_MENDED_BY_MERGING = "adapter-vocabulary-larger"


def repair(
    source: str,
    out: Path,
    base: str | None = None,
    merge: bool = False,
    merge_into: str | None = None,
    trust_remote_code: bool = False,
    say: Say = lambda text: None,
    lora_alpha: float | None = None,
) -> Repaired:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and is left alone. Give --out a new folder.")
    into = merge_into and choose("base to merge into", merge_into.replace("z", "s"), ("original", "dequantised"))
    checkpoint = require_weights(find(source))
    if checkpoint.gguf:
        raise InputError("A GGUF file is fixed by converting it again, from a sound checkpoint.")
    is_state = not checkpoint.is_adapter and bool(wrapped.adapter_tensors(checkpoint))
    if lora_alpha is not None and not (is_state and lora_alpha > 0):
        raise InputError("--lora-alpha takes a number above zero, and is only for a PEFT model's whole state.")
    if not checkpoint.is_adapter and (base or ((merge or into) and not is_state)):
        raise InputError(f"{source} is a full model. --base, --merge and --merge-into are for adapters.")
    model = require_weights(find_base(checkpoint, base)) if checkpoint.is_adapter else checkpoint
    model = replace(model, trusted=trust_remote_code)
    require_outside(out, [str(checkpoint.folder), str(model.folder)])
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with temporary_folder(out.absolute().parent, f".{out.name}.partial-") as folder:
            if checkpoint.is_adapter:
                asked = "you asked for it" if merge or into else None
                done = _adapter(checkpoint, model, folder, asked, into, trust_remote_code, say)
            elif is_state:
                done = _peft_state(model, lora_alpha, folder, into, trust_remote_code, say)
            else:
                done = _model(model, folder, trust_remote_code, say)
            folder.rename(out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another place.") from None
    return done


def _spec_of(model: Checkpoint, trust: bool, values: Checkpoint | None = None) -> ReferenceSpec:
    weights = FileWeights(values or model)
    return ReferenceSpec(model, weights, weights, "bfloat16", "", trust_remote_code=trust)


def _require_space(model: Checkpoint, folder: Path) -> None:
    size = sum(info.nbytes for info in model.tensors.values())
    cache.require_space(folder, max(size, 2 * sum(map(math.prod, model.expected.values()))), "The copy")


def _model(source: Checkpoint, folder: Path, trust: bool, say: Say) -> Repaired:
    with cache.scratch() as staging:
        whole = without_stale_quantisation(source, staging)
        done = _copy_of(whole or source, folder, trust, say)
    removed = ["Removed quantization_config, since no tensor is quantised."] if whole else []
    return replace(done, changes=[*removed, *done.changes] or ["Nothing needed fixing: this is a plain copy."])


def _copy_of(source: Checkpoint, folder: Path, trust: bool, say: Say) -> Repaired:
    _require_space(source, folder)
    say("Writing the copy")
    meant, changes = write_repaired(source, folder)
    changes += repair_text(folder, trust)
    copy = in_folder(folder, trusted=trust)
    # transformers cannot read settings with a byte order mark, so those come from the copy.
    marked = any(inspect_encoding(source))
    say("Verifying it on the reference")
    intended = Reference(_spec_of(copy if marked else source, trust, meant), (None,))
    fixed = Reference(_spec_of(copy, trust), (None,), same_dtype=False)
    verified = verify(intended, fixed, ReferenceTokenizer(copy, None, trust), rounded=False)
    return Repaired(changes, verified)


def _peft_state(
    state: Checkpoint, alpha: float | None, folder: Path, into: str | None, trust: bool, say: Say
) -> Repaired:
    with cache.scratch() as staging:
        base, adapter, scale = split_state(state, alpha, staging)
        done = _adapter(adapter, base, folder, "it was saved unmerged", into, trust, say)
    return replace(done, changes=[scale, *done.changes])


def _base_to_merge_into(base: Checkpoint, into: str | None, say: Say) -> Checkpoint:
    if base.quantisation and into != "dequantised":
        raise InputError(
            f"The base {base.source} is quantised. To keep what QLoRA trained, give --merge-into dequantised. To merge "
            "into the original, give --merge-into original and name the unquantised model with --base."
        )
    return formats.derive("bnb-nf4", base, say) if into == "dequantised" and not base.quantisation else base


def _adapter(
    source: Checkpoint, base: Checkpoint, folder: Path, reason: str | None, into: str | None, trust: bool, say: Say
) -> Repaired:
    """Repair an adapter. `reason` is why it must be merged, if that is known already."""
    if cause := ungathered(source):
        raise RefusedError(cause.message)
    with cache.scratch() as staging:
        meant, changes = adapters.write_with_true_keys(source, base, staging)
        for finding in errors_in([*inspect_pair(meant, base), *inspect_model(base)]):
            if finding.code == "adapter-not-lora" or (
                CODES[finding.code].decisive and finding.code != _MENDED_BY_MERGING
            ):
                raise RefusedError(finding.message)
        if obstacle := why_unmergeable(meant):
            raise RefusedError(obstacle)
        reason = reason or adapters.reason_to_merge(meant, base)
        if reason is None and any(
            finding.mend for finding in inspect_text_setup(ReferenceTokenizer(base, meant, trust))
        ):
            reason = "engines read the tokenizer and the stop tokens from the full model"
        if reason is None:
            changes += adapters.write_stripped(meant, base, folder)
            reason = None if changes else "a full checkpoint serves on any engine"
        if reason is None:
            copy = Reference(_spec_of(base, trust), (in_folder(folder),), same_dtype=False)
        else:
            for stale in folder.iterdir():
                stale.unlink()
            base = _base_to_merge_into(base, into, say)
            _require_space(base, folder)
            say("Merging")
            kind = "the dequantised base" if base.quantisation else base.source
            changes.append(f"Merged the adapter into {kind}, since {reason}.")
            with computing():
                changes += write_merged(_spec_of(base, trust), meant, folder)
            changes += repair_text(folder, trust)
            copy = Reference(_spec_of(in_folder(folder, trusted=trust), trust), (None,), same_dtype=False)
        say("Verifying the copy on the reference")
        intended = Reference(_spec_of(base, trust), (meant,))
        return Repaired(changes, verify(intended, copy, ReferenceTokenizer(base, meant, trust), reason is not None))
