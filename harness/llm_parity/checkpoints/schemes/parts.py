"""The tensors that hold one quantised weight, as their headers must describe them."""

from dataclasses import dataclass

from llm_parity.checkpoints.schemes.scheme import Scheme

FLOATS = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    is_optional: bool = False

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether the shape fits. Writers differ in whether they keep an axis of length one."""
        return [size for size in shape if size != 1] == [size for size in self.shape if size != 1]


def parts_of(scheme: Scheme, shape: tuple[int, ...]) -> dict[str | None, Part]:
    """Return the tensors that hold one weight.

    `shape` has the outputs first, but for a bank of experts. The key None stands for the codes.
    """
    parts = _of_weight(scheme, shape)
    if (activations := scheme.activations) and activations.is_static:
        parts["input_scale"] = Part((), FLOATS)
        if not activations.grid.is_symmetric:
            parts["input_zero_point"] = Part((), ("int8", "int32"))
    return parts


def _of_weight(scheme: Scheme, shape: tuple[int, ...]) -> dict[str | None, Part]:
    grid = scheme.grid
    assert grid is not None
    if scheme.storage == "fp4-blocks":
        blocks = (shape[0], shape[2], shape[1] // grid.columns)
        return {None: Part((*blocks, grid.columns // 2), ("uint8",)), "weight_scale": Part(blocks, ("uint8",))}
    (outputs, inputs), scales = shape, grid.counts(shape)

    def words(count: int) -> int:
        return -(-count * grid.bits // 32)

    def whole(*sizes: int, is_optional: bool = False) -> Part:
        return Part(sizes, ("int32",), is_optional)

    parts: dict[str | None, Part]
    if scheme.storage == "fp4":
        parts = {None: Part((outputs, inputs // 2), ("uint8",)), "weight_scale": Part(scales, ("uint8",))}
        if grid.columns == 16:
            parts |= {"weight_scale": Part(scales, ("float8_e4m3fn",)), "weight_global_scale": Part((), FLOATS)}
    elif scheme.storage in ("codes", "packed"):
        parts = {None: Part(shape, ("int8" if grid.kind == "int" else "float8_e4m3fn",))}
        parts |= {"weight_scale": Part(scales, FLOATS), "weight_g_idx": whole(inputs, is_optional=True)}
        parts |= {None: whole(outputs, words(inputs))} if scheme.storage == "packed" else {}
        if not grid.is_symmetric:
            is_packed = scheme.storage == "packed" and grid.rows == 1
            parts["weight_zero_point"] = whole(words(outputs), scales[1]) if is_packed else Part(scales, ("int8",))
    else:
        codes = whole(inputs, words(outputs)) if scheme.storage == "awq" else whole(words(inputs), outputs)
        parts = {None: codes, "scales": Part(scales[::-1], FLOATS), "qzeros": whole(scales[1], words(outputs))}
        parts["g_idx"] = whole(inputs, is_optional=True)
    return parts
