"""Logits per layer: each layer's hidden state goes through the final norm and the head."""

import numpy as np
import torch

from llm_parity.records.measurements import Depth
from llm_parity.records.trace import Tap
from llm_parity.reference.comparing.replay import Replay
from llm_parity.reference.comparing.scoring import TOP, kl_divergence, log_probabilities, rms_error
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.forward import Forward

_ROWS = 8  # A row through the head, at every layer, costs several times its pass through the whole model.
_LAYERS_AT_ONCE = 4


class Lens:
    def __init__(self, batch: Batch, replay: Replay) -> None:
        spread = np.linspace(0, len(batch.outputs) - 1, min(_ROWS, len(batch.outputs))).astype(int)
        self._rows, self._replay = batch.outputs[spread], replay
        self._states: list[torch.Tensor] = []
        self.depths: list[Depth] = []

    def _keep(self, norm: str, passes: list[Forward]) -> None:
        states = [*(one.stream[self._rows] for one in passes), self._replay.read(Tap(norm, "stream"), self._rows)[0]]
        self._states.append(torch.stack([state.to(passes[0].side.dtype) for state in states]))

    def before_layer(self, layer: int, passes: list[Forward]) -> None:
        family = passes[0].side.family
        if layer:
            self._keep(f"{family.layers}.{layer}.{family.attention.norm}", passes)

    def after_sublayer(self, layer: int, outputs: dict[str, torch.Tensor]) -> None:
        pass

    def finish(self, passes: list[Forward]) -> None:
        side = passes[0].side
        self._keep(side.family.final_norm, passes)
        for states in torch.stack(self._states).split(_LAYERS_AT_ONCE):
            normed = side.module(side.family.final_norm)(states.flatten(0, 2))
            for logits in side.head(normed).unflatten(0, states.shape[:3]):
                truth = logits[0].log_softmax(-1)
                twin, engine = (log_probabilities(other, truth) for other in logits[1:])
                top, probabilities = truth.topk(TOP).indices, truth.exp()
                kl, kl_floor = (float(kl_divergence(truth, other, probabilities).mean()) for other in (engine, twin))
                error, floor = (float(rms_error(truth, other, top).mean()) for other in (engine, twin))
                agreement = float((engine.argmax(1) == top[:, 0]).float().mean())
                name = f"{side.family.layers}.{len(self.depths)}"
                self.depths.append(Depth(name, kl, kl_floor, error, floor, agreement))
