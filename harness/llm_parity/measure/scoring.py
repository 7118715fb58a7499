"""The distances that everything is measured in."""

import numpy as np
import torch

from llm_parity.records.measurements import NOT_FINITE

TOP = 20


def compare_rows(
    engine: torch.Tensor, fp32: torch.Tensor, same_dtype: torch.Tensor, scale: torch.Tensor | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each row, the engine's relative error, the noise floor, and its change of scale beyond that."""
    misses = [rows.to(fp32.dtype) - fp32 for rows in (engine, same_dtype)]
    if scale is not None:
        misses, fp32 = [miss / scale for miss in misses], fp32 / scale
    size = fp32.norm(dim=1).clamp_min(1e-15)
    error, floor = (miss.norm(dim=1) / size for miss in misses)
    engine_gain, same_dtype_values = (torch.linalg.vecdot(miss, fp32) / size**2 for miss in misses)
    gain = torch.where(
        engine_gain.abs() < (engine_gain - same_dtype_values).abs(), engine_gain, engine_gain - same_dtype_values
    )
    # Where even FP32 is not finite, an earlier block is to blame. Where only the same dtype is not, there is no floor.
    unjudged = ~size.isfinite() | (error.isfinite() & ~floor.isfinite())
    error = torch.where(unjudged, 0, error.nan_to_num(NOT_FINITE, NOT_FINITE).clamp_max(NOT_FINITE))
    floor, gain = torch.where(unjudged, torch.inf, floor.nan_to_num(0, 0, 0)), gain.nan_to_num(0, 0, 0)
    return error.float().cpu().numpy(), floor.float().cpu().numpy(), gain.float().cpu().numpy()


def log_probabilities(logits: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return them in the dtype and width of `like`. Tokens that `logits` lacks are all but impossible."""
    values = logits.to(like.device, like.dtype)[:, : like.shape[1]].nan_to_num(0, 1e4, -1e4)
    if values.shape[1] < like.shape[1]:
        values = torch.nn.functional.pad(values, (0, like.shape[1] - values.shape[1]), value=-1e4)
    return values.log_softmax(-1)


def kl_divergence(fp32: torch.Tensor, other: torch.Tensor, probabilities: torch.Tensor | None = None) -> torch.Tensor:
    """Return KL, as a sum of terms that are never negative, so that a tiny divergence is not lost in rounding."""
    change = (other - fp32).clamp_max_(60)
    return torch.linalg.vecdot(fp32.exp() if probabilities is None else probabilities, change.expm1().sub_(change))


def rms_error(fp32: torch.Tensor, other: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return (other.gather(1, tokens) - fp32.gather(1, tokens)).square().mean(1).sqrt()
