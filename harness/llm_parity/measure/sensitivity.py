"""How much rounding can move each row of a recurrent block.

Such a block normalises heads that may be all but zero, so a few rows magnify any rounding many times. The noise floor
in such a row is one draw, and may be small by chance. A few more draws show which rows they are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from llm_parity.reference.models.arithmetic import rounding_unit
from llm_parity.reference.models.passes import Pass
from llm_parity.reference.models.wrapping import first_tensor

_DRAWS = 3


def sensitivity(
    fp32: Pass, forward: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], output: Any
) -> np.ndarray | None:
    """Return the largest relative change of each row, when the block's input is moved as rounding would move it."""
    inputs, exact = args[0] if args else options["hidden_states"], first_tensor(output)
    if not fp32.padded.holds(exact):
        return None
    unit, changes = rounding_unit(fp32.side.engine_dtype), []
    for seed in range(_DRAWS):
        noise = 2 * torch.rand(inputs.shape, generator=torch.Generator().manual_seed(seed)) - 1
        moved = inputs * (1 + unit * noise.to(inputs))
        again = forward(moved, *args[1:], **options) if args else forward(**options | {"hidden_states": moved})
        changes.append(fp32.padded.take(first_tensor(again) - exact).norm(dim=1))
    size = fp32.padded.take(exact).norm(dim=1)
    return (torch.stack(changes).amax(0) / size).nan_to_num(0, 0).float().cpu().numpy()
