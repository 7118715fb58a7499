"""Widens the noise floor for the order of sums, and sets aside what has no floor."""

import math
from dataclasses import replace

import numpy as np
import torch

from llm_parity.records.coverage import Gap
from llm_parity.records.measurements import Measurements
from llm_parity.reference.models import arithmetic
from llm_parity.reference.spec import ReferenceSpec


def floor_spread(spec: ReferenceSpec) -> float:
    """Return the factor on the noise floor.

    BNB's and GGUF's kernels round in 16 bits, whatever the dtype, so the order of their sums does not matter.
    """
    schemes = filter(None, map(spec.engine_weights.quantisation, spec.model.expected))
    return arithmetic.order_spread(getattr(torch, spec.dtype)) if all(scheme.grid for scheme in schemes) else 1.0


def widen_floors(measurements: Measurements, by: float) -> None:
    measurements.blocks = [replace(block, floor=block.floor * by) for block in measurements.blocks]
    measurements.positions = [
        replace(p, error_floor=p.error_floor * by, kl_floor=p.kl_floor * by**2) for p in measurements.positions
    ]
    measurements.depths = [
        replace(d, error_floor=d.error_floor * by, kl_floor=d.kl_floor * by**2) for d in measurements.depths
    ]
    measurements.weights = [replace(weight, floor=weight.floor * by) for weight in measurements.weights]
    measurements.prompt_errors = [replace(token, floor=token.floor * by) for token in measurements.prompt_errors]


def set_aside_unjudged(measurements: Measurements, dtype: str) -> None:
    """Turn rows that cannot be judged into gaps.

    Where the reference gives no number, a finite one of the engine's can be neither right nor wrong.
    """
    ill = [p for p in measurements.positions if p.finite and not (p.fp32_finite and p.same_dtype_finite)]
    of_all = f"at {len(ill)} of {len(measurements.positions)} positions"
    if any(not position.fp32_finite for position in ill):
        reason, way_out = f"the reference's logits are not finite {of_all}", "Look for NaN in the checkpoint."
    else:
        reason = f"transformers overflows in {dtype} {of_all}, so there is no noise floor"
        way_out = "Use --dtype bfloat16 or float32."
    if ill:
        measurements.gaps += [
            Gap(check=check, reason=reason, way_out=way_out) for check in ("tokens", "logits", "gibberish")
        ]
    measurements.positions = [
        p for p in measurements.positions if not p.finite or (p.fp32_finite and p.same_dtype_finite)
    ]

    unjudged = {
        "layers": [block.name for block in measurements.blocks if np.isinf(block.floor).any()],
        "layer-logits": [depth.name for depth in measurements.depths if math.isnan(depth.error_floor)],
        "weights": [weight.name for weight in measurements.weights if math.isnan(weight.error)],
        "logits": ["the prompt" for token in measurements.prompt_errors if not math.isfinite(token.floor)],
    }
    for check, names in unjudged.items():
        if names:
            measurements.gaps.append(
                Gap(check=check, reason=f"the reference is not finite in {names[0]}", way_out=way_out)
            )
    measurements.depths = [depth for depth in measurements.depths if not math.isnan(depth.error_floor)]
    measurements.weights = [weight for weight in measurements.weights if not math.isnan(weight.error)]
    measurements.prompt_errors = [token for token in measurements.prompt_errors if math.isfinite(token.floor)]
