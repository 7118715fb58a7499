"""The values in a GGUF file, under transformers' names and in its row order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints import gguf_layout
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes.scheme import Activations, Grid, Scheme
from llm_parity.errors import InputError, describe

if TYPE_CHECKING:
    import torch

FLOAT_TYPES = ("F32", "F16", "BF16")


@functools.lru_cache(maxsize=2)
def _open(path: str, fingerprint: str) -> Any:
    """Open the file once. Parsing a vocabulary takes the library seconds."""
    return gguf_layout.library().GGUFReader(path)


class GgufWeights:
    def __init__(self, file: Checkpoint, original: Checkpoint) -> None:
        try:
            self._reader = _open(file.source, file.fingerprint)
        except InputError:
            raise
        except Exception as error:
            problem = describe(error, 120)
            raise InputError(f"{file.source} is truncated or damaged ({problem}). Convert it again.") from None
        self._original = original
        self.names = gguf_layout.tensor_names(original)
        self.stored = {tensor.name: tensor for tensor in self._reader.tensors}

    def metadata(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return None if field is None else field.contents()

    def type_of(self, name: str) -> str | None:
        tensor = self.stored.get(self.names.get(name, name))
        return None if tensor is None else tensor.tensor_type.name

    def quantisation(self, name: str) -> Scheme | None:
        kind, gguf = self.type_of(name), gguf_layout.library()
        if kind is None or kind in FLOAT_TYPES:
            return None
        block, width = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        activations = Activations(Grid("int", 8, columns=256 if "_K" in kind or kind.startswith("IQ") else 32))
        # Each bit halves the error. The factor is a block in which one weight dwarfs the rest.
        return Scheme("gguf", activations=activations, most_error=min(0.8, 8 * 2 ** (-8 * width / block)))

    def raw(self, gguf_name: str) -> torch.Tensor:
        import torch

        tensor = self.stored[gguf_name]
        return torch.tensor(gguf_layout.library().dequantize(tensor.data, tensor.tensor_type))

    def get(self, name: str) -> torch.Tensor | None:
        if self.names.get(name) not in self.stored:
            return None
        return gguf_layout.from_gguf_order(self._original, name, self.raw(self.names[name]))
