"""The values in a GGUF file, under transformers' names and in its row order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints import gguf_layout
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.gguf_forms import Undo, undoing
from llm_parity.checkpoints.layout import in_any_layer
from llm_parity.checkpoints.schemes.scheme import Activations, Grid, Scheme
from llm_parity.checkpoints.weights import FileWeights, is_transposed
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
        self.names = gguf_layout.tensor_names(original, self.metadata("general.architecture"))
        self._forms: dict[str, Undo | None] = {}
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

    @property
    def has_known_layout(self) -> bool:
        return self._original.config["model_type"] in gguf_layout.ARCHITECTURES

    def is_understood(self, name: str) -> bool:
        """Return whether it is known how the file holds this tensor. Layers are taken to be alike."""
        if not self.has_known_layout and (key := in_any_layer(name)) not in self._forms:
            values = FileWeights(self._original).get(name) if self.names.get(name) in self.stored else None
            values = values.T if values is not None and is_transposed(self._original, name) else values
            config = self._original.text_config
            self._forms[key] = None if values is None else undoing(self.raw(self.names[name]), values.float(), config)
        return self.has_known_layout or self._forms[in_any_layer(name)] is not None

    def get(self, name: str) -> torch.Tensor | None:
        if name in self._original.expected and not self.is_understood(name):
            return self._as_in_original(name)
        if self.names.get(name) not in self.stored:
            return None
        if self.has_known_layout:
            return gguf_layout.from_gguf_order(self._original, name, self.raw(self.names[name]))
        values = (self._forms.get(in_any_layer(name)) or (lambda stored: stored))(self.raw(self.names[name]))
        return values.T if is_transposed(self._original, name) and not self.quantisation(name) else values

    def _as_in_original(self, name: str) -> torch.Tensor | None:
        is_quantised = any(tensor.tensor_type.name not in FLOAT_TYPES for tensor in self.stored.values())
        if is_quantised and len(self._original.expected[name]) > 1:
            raise InputError(
                f"The GGUF file is quantised, and holds nothing that is known to stand for {name}. "
                "Check that --reference is its original, or check a conversion to F16."
            )
        return FileWeights(self._original).get(name)
