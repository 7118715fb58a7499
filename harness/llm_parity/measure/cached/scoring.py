"""Turns the errors at one look into the stream into scores. Errors pile up, so what counts is a step up in them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from llm_parity.measure.scoring import compare_rows
from llm_parity.records.measurements import NOT_FINITE
from llm_parity.reference.models.batch import Batch

Scores = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each row's error, noise floor and gain."""
_UNSEEN = 1e3
"""The noise floor of a gain that has no effect on the stream."""


@dataclass(frozen=True)
class Rows:
    """Keys, values or final hidden states, as the engine and the two references have them."""

    engine: torch.Tensor
    fp32: torch.Tensor
    same_dtype: torch.Tensor
    least_floor: np.ndarray

    @cached_property
    def whole(self) -> Scores:
        return compare_rows(self.engine, self.fp32, self.same_dtype)

    @cached_property
    def error(self) -> np.ndarray:
        """Without any change of scale. A norm has taken the stream's, so such a change was made after it."""
        error, _, gain = compare_rows(self.engine, self.fp32, self.fp32)
        return np.sqrt(np.maximum(error**2 - gain**2, 0)).clip(max=NOT_FINITE)

    @cached_property
    def floor(self) -> np.ndarray:
        floor = np.maximum(self.whole[1], self.least_floor)
        return np.maximum(floor, np.median(floor))

    @property
    def score(self) -> np.ndarray:
        return self.error / self.floor

    def beyond(self, other: np.ndarray) -> Scores:
        """Return the scores, with a floor that allows for a score that the stream's error explains."""
        error, floor, gain = self.whole
        return error, np.maximum(floor, self.least_floor) * np.maximum(other, 1), gain


def gain_share(rows: Rows) -> float:
    """Return the share of the noise that falls in any one direction. A few large elements have much of it."""
    return max(0.1, rows.fp32.shape[1] ** -0.5)


def first_of_each_token(batch: Batch) -> np.ndarray:
    """Return which rows are a token's first, in prefill or in decode. Its later ones repeat much of its rounding."""
    tokens = np.concatenate([sequence.tokens for sequence in batch.sequences])
    firsts = np.unique(2 * tokens + batch.rows.decode, return_index=True)[1]
    return np.isin(np.arange(len(tokens)), firsts)


def gains(rows: Rows, effects: list[torch.Tensor]) -> list[Scores]:
    """Fit each row's error with the effects of the blocks before it. Return how much too large each would be."""
    basis = torch.stack([*effects, rows.fp32], 2).double().nan_to_num(0, 0, 0)
    sizes = basis.norm(dim=1).clamp_min(1e-30)
    basis = basis / sizes[:, None]
    inverse = torch.linalg.inv(basis.mT @ basis + 1e-9 * torch.eye(basis.shape[2]).to(basis))
    engine, same_dtype = (
        (inverse @ basis.mT @ (side.double() - rows.fp32).nan_to_num(0, 0, 0)[..., None])[..., 0] / sizes
        for side in (rows.engine, rows.same_dtype)
    )
    # Rounding alone swallows a part of a small block's output, where the engine rounds as transformers does.
    gain = torch.where(engine.abs() < (engine - same_dtype).abs(), engine, engine - same_dtype).cpu().numpy()
    reach = (inverse.diagonal(dim1=1, dim2=2).sqrt() * sizes[:, -1:] / sizes).cpu().numpy()
    floors = np.nan_to_num(reach * rows.floor[:, None], nan=_UNSEEN).clip(max=_UNSEEN)
    return [(np.zeros(len(gain)), floors[:, at], gain[:, at].clip(-_UNSEEN, _UNSEEN)) for at in range(len(effects))]
