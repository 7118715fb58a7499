"""A quantised checkpoint's tensors, against its `quantization_config`."""

from collections.abc import Iterator

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import abridged, file_finding, stale_config
from llm_parity.checkpoints.schemes.keys import part_of
from llm_parity.checkpoints.stored_schemes import declared_for, is_stored_quantised, why_undecodable
from llm_parity.records.finding import Finding

_AGAIN = "Quantise or export the checkpoint again."
_SCALES = ("weight_scale", "scales", "weight_global_scale", "input_scale")


def inspect_quantised(model: Checkpoint) -> list[Finding]:
    names = [name for name in model.expected if name in model.tensors] if model.declared else []
    findings = [finding for name in names for finding in _of_tensor(model, name)]
    if findings and not any(is_stored_quantised(model, name) for name in names):
        return [stale_config("quantisation-mismatch")]
    return abridged(findings)


def _of_tensor(model: Checkpoint, name: str) -> Iterator[Finding]:
    assert model.layout is not None and model.declared is not None
    scheme, setting, dtype = declared_for(model, name), model.declared.exceptions_key, model.tensors[name].dtype
    module = name.removesuffix(".weight")
    if not is_stored_quantised(model, name):
        if scheme and name in model.layout.projections:
            text = (
                f"{module} is not quantised ({dtype}), and `{setting}` in quantization_config does not leave it out. "
                f"An engine may read its values as codes. Leave it out there, or quantise it."
            )
            yield file_finding("quantisation-mismatch", text, name)
    elif scheme is None:
        text = f"{module} is quantised ({dtype}), and quantization_config says that it is not. Fix `{setting}` there."
        yield file_finding("quantisation-state", text, name)
    elif problem := why_undecodable(model, name, scheme) or _why_scales_are_void(model, name):
        yield file_finding("quantisation-state", f"{name} is broken: {problem}. {_AGAIN}", name)


def _why_scales_are_void(model: Checkpoint, name: str) -> str | None:
    """Return why the scales cannot be right, if so. Single scales may be zero, for rows that are."""
    for part in (part_of(name, part) for part in _SCALES if model.has_data):
        if part in model.tensors:
            scales = model.read(part).float()
            if not scales.isfinite().all() or not scales.any():
                return f"{model.tensors[part].key} is {'not finite' if scales.any() else 'all zero'}"
    return None
