"""A quantised or converted checkpoint, against its original."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from llm_parity.checkpoints import gguf_layout
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.inspection.codes import abridged, file_finding
from llm_parity.checkpoints.inspection.gguf_vocabulary import inspect_vocabulary
from llm_parity.checkpoints.schemes.scheme import Scheme
from llm_parity.checkpoints.weights import FileWeights, Weights, is_transposed
from llm_parity.records.finding import Finding, listing

if TYPE_CHECKING:
    import torch

_AGAIN = "Convert it again."
_UNQUANTISED = 2**-8
"""The most that 16 bits change a tensor, relative to its size. Unrelated values differ by 1.4."""
_MOVED, _BEYOND_ROUNDING = 1.1, 1.5
"""Multiples of the error of rounding the original to nearest. Quantisers that only round stay within the first."""


@dataclass(frozen=True)
class Distance:
    """Of one tensor of a copy from the original's, relative to its size."""

    tensor: str
    value: float
    limit: float
    is_moved: bool = False
    """It is not simply the original, rounded."""
    problem: str | None = None
    """Where that is more than the two numbers say."""

    def finding(self, label: str | None = None) -> Finding:
        problem = f"differs from the original by {self.value:.1%}, and its type explains {self.limit:.1%}"
        return file_finding(
            "conversion-tensor", f"{label or self.tensor} {self.problem or problem}. {_AGAIN}", self.tensor
        )

    @property
    def is_explained(self) -> bool:
        return self.value <= self.limit


def distances(
    copy: Weights, intended: Weights, original: Checkpoint, left_out: Collection[str] = ()
) -> Iterator[Distance]:
    for name in (name for name in original.expected if name not in left_out):
        if (wanted := intended.get(name)) is None:
            continue
        values, scheme = copy.get(name), copy.quantisation(name)
        if is_transposed(original, name):  # Quantised, GPT-2's projections are stored output first.
            wanted = wanted if intended.quantisation(name) else wanted.T
            values = values if scheme or values is None else values.T
        if values is None or values.shape != wanted.shape:
            problem = "is missing" if values is None else f"has shape {list(values.shape)}, not {list(wanted.shape)}"
            yield Distance(name, math.inf, 0, problem=problem)
            continue
        wanted = wanted.float()
        size = wanted.norm().clamp_min(1e-30)
        value = float((values - wanted).norm() / size)
        rounding = float((as_rounded(wanted, scheme) - wanted).norm() / size) if scheme and scheme.grid else 0.0
        limit = (scheme and scheme.most_error) or _BEYOND_ROUNDING * rounding + _UNQUANTISED
        distance = Distance(name, value, limit, is_moved=not value <= _MOVED * rounding + _UNQUANTISED)
        raw = copy.raw(copy.names[name]) if isinstance(copy, GgufWeights) and not distance.is_explained else None
        if raw is not None and (raw - wanted).norm() / size <= limit:
            problem = "has its rows in transformers' order: they were not permuted for llama.cpp's rotary embedding"
            distance = replace(distance, problem=problem)
        yield distance


def as_rounded(matrix: "torch.Tensor", scheme: Scheme) -> "torch.Tensor":
    """Round to nearest. A tensor of several experts has each one's inputs first."""
    from llm_parity.checkpoints.schemes.rounding import rounded

    assert scheme.grid is not None
    if matrix.ndim == 2:
        return rounded(scheme.grid, matrix)
    return rounded(scheme.grid, matrix.mT.flatten(0, 1)).view(matrix.mT.shape).mT


def inspect_gguf(file: Checkpoint, original: Checkpoint) -> Iterator[Finding]:
    copy = GgufWeights(file, original)
    yield from _metadata(copy, original) if copy.has_known_layout else ()
    yield from inspect_vocabulary(copy, original)
    if not original.has_data:
        yield file_finding("data-not-read", "The original's weights were not downloaded, so no tensor was compared.")
        return
    unknown = [name for name in original.expected if not copy.is_understood(name)]
    if original.layout and original.layout.embedding_tensor in unknown:  # No converter changes it much.
        text = "The file's embedding is not the original's. Name the model that it was made from with --reference."
        yield file_finding("conversion-tensor", text, original.layout.embedding_tensor)
    far = (one for one in distances(copy, FileWeights(original), original, unknown) if not one.is_explained)
    yield from abridged(
        [distance.finding(f"{distance.tensor} ({copy.names.get(distance.tensor)})") for distance in far]
    )
    if not copy.has_known_layout:
        kind, also = original.config["model_type"], f", nor was {listing(unknown, 2)}" * bool(unknown)
        text = f"GGUF's layout for {kind} is not known, so its metadata was not compared{also}. A run tries them."
        yield file_finding("data-not-read", text)
    elif extra := sorted(copy.stored.keys() - {*copy.names.values(), "output.weight", "rope_freqs.weight"}):
        yield file_finding("tensor-unexpected", f"{listing(extra)} is in no module of the original. {_AGAIN}", extra[0])


def _metadata(copy: GgufWeights, original: Checkpoint) -> Iterator[Finding]:
    architecture = gguf_layout.architecture(original)
    size = original.config["hidden_size"] // original.config["num_attention_heads"]
    # What llama.cpp assumes where a key is absent.
    defaults = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    defaults |= {"rope.freq_base": 10000, "attention.head_count_kv": original.config["num_attention_heads"]}
    defaults["rope.dimension_count"] = copy.metadata(f"{architecture}.attention.key_length") or size
    for key, wanted in {"general.architecture": architecture, **gguf_layout.metadata(original)}.items():
        held = copy.metadata(key)
        held = defaults.get(key.partition(".")[2]) if held is None else held
        close = isinstance(wanted, float) and isinstance(held, (int, float)) and abs(held - wanted) <= 1e-6 * wanted
        if held != wanted and not close:
            yield file_finding("conversion-metadata", f"{key} is {held}, and the original has {wanted}. {_AGAIN}", key)
    if gguf_layout.frequency_divisors(original) and "rope_freqs.weight" not in copy.stored:
        yield file_finding("conversion-metadata", f"rope_freqs.weight is missing: RoPE is not scaled. {_AGAIN}")
