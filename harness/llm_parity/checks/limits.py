"""Every limit, in one place."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limits:
    """Multiples of the noise floor. Each lies well above the highest score of a healthy vLLM on a CPU."""

    block: float = 2.5
    """A block's error, pooled over many rows."""
    row: float = 12.0
    """One row's error: a single draw from a long-tailed distribution."""
    gain: float = 1.5
    """A block's change of scale, in rounding units. Rounding has no direction, so this is the finer test."""
    logprob: float = 3.0
    position: float = 15.0
    kl: float = 9.0
    """KL grows as the square of the error."""
    margin: float = 12.0
    depth: float = 6.0
    weight: float = 2.0
    weight_row: float = 8.0

    @property
    def by_metric(self) -> dict[str, float]:
        names = ("block", "row", "gain", "logprob", "position", "margin", "depth", "weight")
        limits = {f"{name}_score": getattr(self, name) for name in names}
        return limits | {"kl_ratio": self.kl, "pooling_score": self.logprob, "pixel_levels": PIXEL_LEVELS}

    def logprob_for(self, count: int) -> float:
        """Return the limit for the mean log-probability error over `count` positions."""
        return for_sample(self.logprob, self.position, count)

    def widened_for(self, runs: int) -> "Limits":
        """Return limits for so many runs.

        With many runs, some score high by chance. The highest grows with the logarithm of their number.
        """
        return Limits(**{name: limit * (1 + math.log10(runs) / 5) for name, limit in vars(self).items()})

    def through_cache(self) -> "Limits":
        """Return the limits for a compiled engine's layers, where the score is a step up from the layer before."""
        return replace(self, block=self.block * STEP_SHARE)

    def for_groups(self, count: int) -> "Limits":
        """Return the limits for each of `count` requests or places in the batch.

        Up to a few dozen, each is judged as if it ran alone.
        """
        return self.widened_for(math.ceil(count / GROUPS_AS_ALONE))


def is_within(score: float, limit: float) -> bool:
    """Return whether a score passes. Every limit is asked this way round, so that NaN never does."""
    return score <= limit


def for_sample(many: float, single: float, count: float) -> float:
    """Return the limit for a mean over `count` values: from that of one value, it nears that of many as 1/√count."""
    return many + (single - many) * max(0.0, (count**-0.5 - 1 / 8) / (1 - 1 / 8))


GROUPS_AS_ALONE = 64
LEAST_FOR_GAIN = 8
GAIN_SIGMAS = 5.0
"""Standard errors that a group's gain must also exceed. Rounding can scale a whole row, as it does where vLLM's CPU
router takes its softmax in bfloat16, and then some of many small groups have a gain by chance."""
STEP_SHARE = 0.8
"""Of the limit for a block. A step is measured on the whole stream, where no one kernel's rounding stands out."""
MOST_TRUNCATION = 1.5
"""Rounding units by which a kernel may shrink its output in every layer. One that cuts bits off, as vLLM's AVX2 kernels
for RoPE and attention do, loses 0.72 units each time. This allows for two."""
TIMES_NEARER = 2.0
"""Another adapter is named as a cause only where the engine is this much nearer to it."""
LEAST_SHARE = 0.5
"""Of a fine-tune's update. With less of it, the served model is nearer to the base."""
NOTHING_MERGED = 0.01
"""With a smaller share of the update, a merged copy is the base."""
SHARE_SIGMAS = 5.0
"""Standard errors by which a share must fall short of the whole."""
GIBBERISH_NATS = 5.0
"""The FP32 reference finds a typical new token over a hundred times less likely than its own."""
GROSS_KL = 1.0
"""Beyond what any usable quantisation costs."""
CALIBRATED_BLOCK = 2.5
"""A calibrated copy's error in a block, as a multiple of that of rounding to nearest."""
CALIBRATED_USUAL = 1.3
"""The same for the median of that block over the layers."""
STANDS_OUT = 2
"""A calibrated tensor is named where it is this many times as far off as its like in other layers."""
WORSE_ERROR = 0.6
WORSE_GAIN = 0.5
"""Shares of the limits for one engine, by which a second may be further off than a first on the same tokens. Summing
in another order, in halves that are rounded apart, stays within them."""
RUINOUS_KL = 0.1
"""Where rounding alone costs this much, it hides a fault that costs as much as 4-bit weights do."""
LEAST_FOR_RUIN = 16
"""Positions. Rounding ruins a few in any model."""
SAMPLING_SIGMAS = 5.0
"""One healthy run in a million goes past it."""
SUSPECT_SLOPES = (0.6, 1.5)
"""Between these, the engine follows a suspect."""
SUSPECT_SIGMAS = 6.0
"""Standard errors by which that slope must exceed the same-dtype reference's. One block alone needs a third more."""
LEAST_SLOPE_BEYOND_ROUNDING = 0.4
"""By so much it must exceed the same-dtype reference's. Rounding in 16 bits undoes a part of a soft cap."""
LEAST_TOKENS_FOR_SLOPE = 5
LEFT_OF_A_FAULT = 0.25
"""Of a faulty block's squared error, the most that a suspect may leave, and still be named for it."""
LEFT_OF_A_GROSS_FAULT = 0.001
"""A suspect that leaves no more than this share need not bring the block within its limit."""
PIXEL_LEVELS = 0.6
"""Of a colour's 256, as a root mean square. Rounding each pixel the other way gives at most 0.5."""
OWN_MARGIN = 1e-3
"""The engine's own log-probabilities reach us rounded."""
