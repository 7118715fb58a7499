"""What repro.py needs for a quantised checkpoint: the harness's own decoder, and which tensor has which scheme."""

import inspect
import re
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path
from types import ModuleType
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.formats.quantised import quantise
from llm_parity.checkpoints.layout import in_any_layer
from llm_parity.checkpoints.schemes import decoding, keys, rounding
from llm_parity.checkpoints.schemes.scheme import Grid
from llm_parity.checkpoints.schemes.stored import matrix_shape, stored_scheme

_TEMPLATE = Path(__file__).with_name("repro_quantised.py.txt")
_IMPORTS = """import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
"""
_FIELDS = ("key", "module", "shape", "storage", "grid", "inputs")


def source(is_derived: bool) -> str:
    pieces = [_IMPORTS, inspect.getsource(Grid), *map(_body_of, (keys, rounding, decoding))]
    if is_derived:
        pieces.append(inspect.getsource(quantise))
    return "\n\n\n".join(piece.strip() for piece in (*pieces, _TEMPLATE.read_text())) + "\n"


def _body_of(module: ModuleType) -> str:
    return re.sub(r"^(from llm_parity|import ).*\n+", "", inspect.getsource(module), flags=re.M)


def data(model: Checkpoint, is_derived: bool) -> dict[str, Any]:
    """Tensors that differ only in their layer share an entry."""
    layout = model.layout
    assert layout is not None
    layers: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name in model.expected:
        if (scheme := stored_scheme(model, name)) and scheme.grid:
            key, module = keys.split(model.tensors[name].key)[0], layout.module_name(name).removesuffix(".weight")
            grids = astuple(scheme.grid), scheme.activations and astuple(scheme.activations.grid)
            entry = in_any_layer(key), in_any_layer(module), matrix_shape(model, name), scheme.storage, *grids
            layers[entry].append(next((step for step in key.split(".") if step.isdigit()), ""))
    return {
        "is_derived": is_derived,
        "config": model.quantisation if is_derived else None,
        "files": ["model.safetensors"] if is_derived else list(model.weight_files),
        "tensors": [dict(zip(_FIELDS, entry, strict=True), layers=",".join(own)) for entry, own in layers.items()],
    }
