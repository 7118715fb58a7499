"""Which of a checkpoint's tensors are quantised, by its config and by its headers."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes.keys import part_of
from llm_parity.checkpoints.schemes.parts import FLOATS, parts_of
from llm_parity.checkpoints.schemes.scheme import Scheme


def declared_for(model: Checkpoint, tensor: str) -> Scheme | None:
    """Return the tensor's scheme, if it is the matrix of a linear module."""
    if model.declared is None or model.layout is None:
        return None
    names = (
        tensor,
        model.layout.module_name(tensor),
        *([model.tensors[tensor].key] if tensor in model.tensors else []),
    )
    return model.declared.scheme_for([name.removesuffix(".weight") for name in names])


def is_stored_quantised(model: Checkpoint, tensor: str) -> bool:
    info = model.tensors.get(tensor)
    return info is not None and len(info.shape) > 1 and info.dtype not in (*FLOATS, "float64", "int64", "bool")


def stored_scheme(model: Checkpoint, tensor: str) -> Scheme | None:
    return declared_for(model, tensor) if is_stored_quantised(model, tensor) else None


def matrix_shape(model: Checkpoint, tensor: str) -> tuple[int, ...]:
    """Return the shape as quantised files have it: with the outputs first."""
    layout = model.layout
    assert layout is not None
    shape = layout.expected.get(tensor) or layout.expected[layout.embedding_tensor]
    return shape[::-1] if tensor in layout.transposed else shape


def why_undecodable(model: Checkpoint, tensor: str, scheme: Scheme) -> str | None:
    shape = matrix_shape(model, tensor)
    if len(shape) != (3 if scheme.storage == "fp4-blocks" else 2):
        return f"it has {len(shape)} axes in the model, and quantization_config describes no such tensor"
    for name, part in parts_of(scheme, shape).items():
        info = model.tensors.get(part_of(tensor, name))
        if info is None and not part.is_optional:
            return f"its {name} is in no weight file"
        if info and info.dtype not in part.dtypes:
            return f"{info.key} is {info.dtype}, and quantization_config calls for {part.dtypes[0]}"
        if info and not part.has_shape(info.shape):
            return f"{info.key} has shape {list(info.shape)}, and the config calls for {list(part.shape)}"
    return None
