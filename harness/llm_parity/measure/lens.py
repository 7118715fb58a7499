"""Logits per layer: each layer's hidden state goes through the final norm and the head."""

import numpy as np
import torch

from llm_parity.checkpoints.layout import Layout
from llm_parity.measure.ledger import Ledger
from llm_parity.measure.scoring import TOP, kl_divergence, log_probabilities, rms_error
from llm_parity.measure.streams import layers_that_made
from llm_parity.records.measurements import Depth, Position
from llm_parity.records.trace import Tap
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.streamed import Outcome

_ROWS = 8  # A row through the head, at every layer, costs several times its pass through the whole model.
_LAYERS_AT_ONCE = 4


class Lens:
    def __init__(self, layout: Layout, taps: list[Tap], ledger: Ledger) -> None:
        outputs = ledger.batch.outputs
        self._rows = outputs[np.linspace(0, len(outputs) - 1, min(_ROWS, len(outputs))).astype(int)]
        self._layout, self._ledger = layout, ledger
        ends = {layer: tap for tap, layer in layers_that_made(layout, taps).items() if layer >= 0}
        self._layers = {tap: layer for layer, tap in ends.items()}
        self._states: dict[Tap, torch.Tensor] = {}
        """The FP32 reference's rows and the same-dtype reference's."""

    def see(self, free: Pass, tap: Tap, reference_rows: torch.Tensor) -> None:
        if tap in self._layers:
            empty = reference_rows.new_zeros(2, len(self._rows), reference_rows.shape[1])
            _, among_mine, in_padded = np.intersect1d(self._rows, free.padded.rows, return_indices=True)
            states = self._states.setdefault(tap, empty)
            states[int(free.side.is_same_dtype), among_mine] = reference_rows[in_padded].to(states.dtype)

    def depths(self, fp32: LayerwiseModel, outcome: Outcome, without: list[Position]) -> list[Depth]:
        """Compare each layer. `without` are the positions at which the same-dtype reference gives no noise floor."""
        assert self._layout.final_norm is not None
        batch = self._ledger.batch
        firsts = {sequence.request: sequence.prompt_length - 1 for sequence in batch.sequences}
        unsteady = {(position.request, firsts[position.request] + position.index) for position in without}
        places = zip(batch.rows.request[self._rows].tolist(), batch.rows.position[self._rows].tolist(), strict=True)
        kept = np.flatnonzero([place not in unsteady for place in places])
        if not len(kept):
            return []
        taps, depths = list(self._states), []
        for start in range(0, len(taps), _LAYERS_AT_ONCE):
            chosen = taps[start : start + _LAYERS_AT_ONCE]
            states = torch.stack([self._with_engine(tap)[:, kept] for tap in chosen])
            normed = fp32.module(self._layout.final_norm)(states.flatten(0, 2))
            for tap, logits in zip(chosen, outcome.head(normed).unflatten(0, states.shape[:3]), strict=True):
                depths.append(_depth(self._layout.layer(self._layers[tap]), logits))
        return depths

    def _with_engine(self, tap: Tap) -> torch.Tensor:
        states = self._states[tap]
        return torch.cat([states, self._ledger.read(tap, self._rows, states.device)[0].to(states.dtype)[None]])


def _depth(name: str, logits: torch.Tensor) -> Depth:
    fp32 = logits[0].log_softmax(-1)
    same_dtype, engine = (log_probabilities(other, fp32) for other in logits[1:])
    top, probabilities = fp32.topk(TOP).indices, fp32.exp()
    kl, kl_floor = (float(kl_divergence(fp32, other, probabilities).mean()) for other in (engine, same_dtype))
    error, floor = (float(rms_error(fp32, other, top).mean()) for other in (engine, same_dtype))
    return Depth(name, kl, kl_floor, error, floor, agreement=float((engine.argmax(1) == top[:, 0]).float().mean()))
