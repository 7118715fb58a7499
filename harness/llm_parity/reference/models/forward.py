"""One side's pass over one batch, a block at a time."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from llm_parity.checkpoints.families import Sublayer
from llm_parity.reference.models.attention import attend
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.layerwise import LayerwiseModel


class Forward:
    def __init__(self, side: LayerwiseModel, batch: Batch) -> None:
        self.side, self._family = side, side.family
        self.experts: torch.Tensor | None = None
        """For each row, the experts that a router must choose."""
        by_length: dict[int, list[int]] = defaultdict(list)
        for at, sequence in enumerate(batch.sequences):
            by_length[len(sequence.tokens)].append(at)
        self.stream = torch.empty(batch.starts[-1], side.config.hidden_size, dtype=side.dtype, device=side.device)
        self._arguments: dict[int, list[dict[str, Any]]] = {}
        """By a sequence's length, and by layer."""
        self._spans = [slice(start, end) for start, end in pairwise(batch.starts)]
        if "dynamic" in str(getattr(side.config, "rope_parameters", "")):
            self._embed([[0]])  # Dynamic RoPE remembers its longest sequence, until a short one resets it.
        for length, members in sorted(by_length.items()):
            rows = torch.tensor([batch.starts[at] for at in members])[:, None] + torch.arange(length)
            self.stream[rows], self._arguments[length] = self._embed([batch.sequences[at].tokens for at in members])

    def _embed(self, tokens: list[list[int]]) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        """Runs transformers' own forward with the layers left out, to get the masks and angles that it gives each."""
        layers, calls = self.side.model.get_submodule(self._family.layers), []
        signature = inspect.signature(layers[0].forward)

        def note(*args: Any, **options: Any) -> torch.Tensor:
            calls.append(signature.bind(*args, **options).arguments)
            return args[0]

        for layer in layers:
            layer.forward = note
        try:
            self.side.module(self._family.body)(torch.tensor(tokens, device=self.side.device), use_cache=False)
        finally:
            for layer in layers:
                del layer.forward
        return calls[0]["hidden_states"], list(map(_for_one_sequence, calls))

    def angles(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """RoPE's cosines and sines for the longest sequence."""
        cos, sin = self._arguments[max(self._arguments)][layer]["position_embeddings"]
        return cos, sin

    def block(self, layer: int, name: str) -> torch.nn.Module:
        return self.side.model.get_submodule(f"{self._family.layers}.{layer}.{name}")

    def attend(
        self, layer: int, rows: torch.Tensor, given: Sequence[torch.Tensor] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        spans = [(span, self._arguments[span.stop - span.start][layer]) for span in self._spans]
        block = self.block(layer, self._family.attention.block)
        return attend(block, rows.to(self.side.device, self.side.dtype), spans, given)

    def apply(self, layer: int, name: str, rows: torch.Tensor) -> torch.Tensor:
        """One block of a layer, on any input."""
        if name == self._family.attention.block:
            return self.attend(layer, rows)[0]
        block, rows = self.block(layer, name), rows.to(self.side.device, self.side.dtype)
        if name == self._family.mlp.block and self._family.router and self.experts is not None:
            with getattr(block, self._family.router).register_forward_hook(partial(_route, self.experts)):
                return block(rows[None])[0]
        result = block(rows[None])
        return result[0]  # The one batch; or a router's logits, which come first and have no batch.

    def advance(self, layer: int, sublayer: Sublayer) -> dict[str, torch.Tensor]:
        """Takes the stream through half a layer. Returns what each block gave."""
        outputs, rows = {}, self.stream
        for name in filter(None, (sublayer.norm, sublayer.block, sublayer.after)):
            rows = outputs[name] = self.apply(layer, name, rows)
        self.stream = self.stream + rows
        return outputs


def _for_one_sequence(call: dict[str, Any]) -> dict[str, Any]:
    mask, angles = call.get("attention_mask"), call.get("position_embeddings")
    rotary = {"position_embeddings": [table[:1] for table in angles]} if angles else {}
    return {"attention_mask": None if mask is None else mask[:1], **rotary}


def _route(experts: torch.Tensor, router: Any, args: Any, output: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    logits, weights, _ = output
    experts = experts.to(logits.device)
    return logits, logits.to(weights.dtype).gather(1, experts).softmax(-1), experts
