"""The engine's errors beside the same-dtype reference's. The reference measures them, and the checks judge them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from llm_parity.records.coverage import Gap
from llm_parity.records.suspects import SuspectFit
from llm_parity.records.trace import Operand, Slot

NOT_FINITE = 1e6
"""The error of a result that is not finite, so that it can be sorted and stored."""
Kind = Literal["norm", "attention", "mlp", "mixer", "projection"]
"""A `mixer` takes attention's place: linear attention, Mamba, a convolution. A `projection` is a bare matrix."""
Top = list[tuple[int, float]]
BlockKind = Literal["embedding", "sum", "layer", "router", "choice", "rotary", "head"] | Kind | Operand
"""A `layer` is a step of the stream that has blocks in it which could not be paired with the engine's."""


@dataclass(frozen=True)
class Draw:
    """A sampled token, under the distribution that it should have come from."""

    excess_mass: float
    """The probability of all likelier tokens, less top-p. It is negative for a token that may be drawn."""
    below_edge: float
    """How far its logit is below that of the last token that may be drawn."""
    deviation: float
    """Its log-probability, less the expected one."""
    variance: float


@dataclass(frozen=True)
class Effect:
    """What an adapter changes in the FP32 log-probabilities, and what the engine's differ by from the base's.

    Each field is a mean over the likeliest tokens.
    """

    intended: float
    """The square of the first."""
    served: float
    """The square of the second."""
    product: float


@dataclass(frozen=True)
class Position:
    """One generated token. Errors are against the FP32 reference; each floor is the same-dtype reference's error."""

    request: int
    index: int
    token: int
    margin: float
    """How much the FP32 reference prefers its own token to this one, in nats."""
    error_floor: float
    kl_floor: float
    error: float | None = None
    """Root mean square log-probability error over the likeliest tokens. None where the engine gives none."""
    kl: float | None = None
    finite: bool = True
    fp32_finite: bool = True
    same_dtype_finite: bool = True
    own_margin: float = 0.0
    """The same margin under the engine's own numbers: zero for a true greedy choice."""
    fp32_logprob: float = 0.0
    truth_top: Top = field(default_factory=list)
    engine_top: Top = field(default_factory=list)
    draw: Draw | None = None
    slot: Slot | None = None
    effect: Effect | None = None


@dataclass(frozen=True)
class Rows:
    request: np.ndarray
    position: np.ndarray
    decode: np.ndarray
    slot: np.ndarray
    """The request's place in the batch of the step that computed the row, or -1."""
    is_last: np.ndarray

    @classmethod
    def unbatched(cls, request: np.ndarray, position: np.ndarray, decode: np.ndarray) -> "Rows":
        return cls(request, position, decode, np.full(len(request), -1), np.zeros(len(request), bool))


@dataclass(frozen=True, eq=False)
class Block:
    """One module, replayed on the engine's own input. The arrays have a value for each of `rows`."""

    name: str
    layer: int
    kind: BlockKind
    rows: Rows
    error: np.ndarray
    """Relative to the size of the FP32 reference's row."""
    floor: np.ndarray
    """Infinite for a row that cannot be judged, since one of the two references is not finite there."""
    gain: np.ndarray
    """The part of the error that is a change of scale, beyond any that the same-dtype reference has too."""
    unit: float
    """One rounding unit of the arithmetic."""
    rank: int | None = None
    """Set where the ranks disagree: the one that is furthest off."""
    step: str | None = None
    """Where it is one step of the module: a quantised projection, or else what makes that projection's input."""
    spans: tuple[str, ...] = ()
    """The blocks that are judged with it, since no probe saw them alone."""
    is_unrelated: bool = False
    """It is an operand in no form that is known, so the reference went on with its own."""
    may_truncate: bool = True
    """It may run a kernel that cuts bits off."""
    from_cache: bool = False
    """It was seen through a compiled engine's KV cache. Its floor allows for the error that the row came in with."""
    gain_share: float = 1 / 3
    """Of the floor, what counts as one unit of gain."""
    sums_in_16_bits: bool = False
    """Its floor grows with the position. Terms that are too small for its sums are lost, which is a change of scale."""


@dataclass(frozen=True)
class Depth:
    """The hidden state after one layer, read through the final norm and the head."""

    name: str
    kl: float
    kl_floor: float
    error: float
    error_floor: float
    agreement: float


@dataclass(frozen=True)
class Weight:
    name: str
    rank: int | None
    error: float
    floor: float
    worst_row: int
    worst_row_error: float
    similarity: float
    """The cosine between what the engine computes and what the file says."""
    scale: float
    equals: str | None = None
    """Another tensor whose values the engine holds here."""
    covers: tuple[str, ...] = ()
    """The tensors of the files that it stands for."""
    is_expert: bool = False
    """It is what a whole expert computes, summed over the ranks."""
    unequal: float = 0.0
    """Of the values that were read one by one, the share that are not the model's."""


@dataclass(frozen=True)
class Part:
    """A step within a block, replayed on the engine's own input to that step."""

    name: str
    rank: int | None
    score: float
    heads: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class PromptError:
    """Of one prompt token's log-probability."""

    request: int
    error: float
    floor: float


@dataclass
class Measurements:
    unit: float
    """One rounding unit of the engine's dtype."""
    positions: list[Position] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    suspects: list[SuspectFit] = field(default_factory=list)
    depths: list[Depth] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    prompt_errors: list[PromptError] = field(default_factory=list)
    kept_by_rounding: dict[int, float] = field(default_factory=dict)
    """For each adapter, the share of what it adds to its layers' outputs that rounding to the dtype leaves."""
    unreplayed: list[int] = field(default_factory=list)
    """Requests whose rows the trace lacks."""
    unrecorded_logits: Counter[int] = field(default_factory=Counter)
    """For each request, at how many positions only the API's top tokens were to be had."""
    uncalled_blocks: list[str] = field(default_factory=list)
    """The engine has them, and was not seen to run them once for each token."""
    lost_taps: list[str] = field(default_factory=list)
    """They were planned, and the trace has no rows of them."""
    unpaired_blocks: list[str] = field(default_factory=list)
    """They were replayed only as a part of their layer."""
    unreached_taps: list[str] = field(default_factory=list)
    """Where the reference had no rows like the engine's."""
    has_angles: bool = False
    """The reference's attention gets tables for RoPE, against which a probe of the engine's can be judged."""
    free_routing: bool = False
    """A mixture of experts in which each side chose its own."""
    gaps: list[Gap] = field(default_factory=list)
    trace_problem: str | None = None
    """Why the engine's rows could not be matched to the requests."""


@dataclass(frozen=True)
class Cost:
    """What quantising did to the model, whichever engine runs it. The arrays have a value for each token."""

    kl: np.ndarray
    agrees: np.ndarray
    surprise: np.ndarray | None = None
    """How much less likely the quantised model finds the token, in nats."""
    losses: dict[str, float] = field(default_factory=dict)
    """Each block's own error, relative to the stream that it adds to."""
