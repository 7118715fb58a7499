"""The part of a case's measurements that is stored, for people to look at."""

from typing import Literal

from pydantic import Field

from llm_parity.records.base import Record, stored_only_if_set


class BlockSummary(Record):
    name: str
    prefill: float | None
    """Error as a multiple of the floor."""
    decode: float | None
    worst_row: float
    faulty: bool
    limit: float | None = stored_only_if_set(None)
    """For the higher of its two scores. With few rows it is wider than the usual one."""
    kind: str | None = stored_only_if_set(None)


class LayerLogits(Record):
    kl: float
    floor: float
    agreement: float


class ErrorMap(Record):
    """The worst score in each layer, over runs of neighbouring rows."""

    columns: tuple[str, ...]
    scores: tuple[tuple[float, ...], ...]


class Choice(Record):
    """A position at which the engine's token is not the FP32 reference's."""

    index: int
    kind: Literal["near-tie", "fault", "sampled"]
    margin: float
    noise: float
    engine_top: tuple[tuple[str, float], ...]
    truth_top: tuple[tuple[str, float], ...]


class Text(Record):
    request: int
    prompt: str
    """The end of the prompt."""
    tokens: tuple[str, ...]
    choices: tuple[Choice, ...]


class Parting(Record):
    request: int
    shared: str
    engine: str
    reference: str
    near_tie: bool


class QuantisationCost(Record):
    kl: float
    agreement: float
    against: str
    tokens: int | None = None
    """None in reports that kept neither this nor what follows."""
    perplexity_change: float | None = None
    """As a share of the original's perplexity."""
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Of 95%, by the name of the figure."""
    losses: dict[str, float] = Field(default_factory=dict)
    """The blocks that lose most, each with its own error relative to the stream that it adds to."""


class BlockPair(Record):
    """One block on two engines. Each score is its error as a multiple of the floor."""

    name: str
    first: float
    second: float
    nearer: Literal["first", "second"] | None
    """To the FP32 reference. None where their errors are equal."""


class Comparison(Record):
    identical: bool
    """Bit for bit, in all that both engines showed. False where nothing could be compared."""
    first_difference: str | None = None


class CaseComparison(Comparison):
    first_case: str
    compared: Literal["blocks", "logits", "outputs", "nothing"]
    blocks: tuple[BlockPair, ...] = ()


class Thumbnail(Record):
    request: int
    size: tuple[int, int]
    """The width and height of the image itself."""
    png: str = Field(pattern=r"^[A-Za-z0-9+/=]*$", max_length=2**16)
    """In base64."""


class Evidence(Record):
    block_limit: float | None = None
    row_limit: float | None = None
    blocks: tuple[BlockSummary, ...] = ()
    layer_logits: tuple[LayerLogits, ...] = ()
    error_map: ErrorMap | None = None
    texts: tuple[Text, ...] = ()
    parting: Parting | None = None
    quantisation: QuantisationCost | None = None
    limits: dict[str, float] | None = stored_only_if_set(None)
    """The usual limit of each metric that is a score."""
    comparison: CaseComparison | None = stored_only_if_set(None)
    """On the second engine's case of `parity compare`."""
    tower: tuple[BlockSummary, ...] = stored_only_if_set(())
    images: tuple[Thumbnail, ...] = stored_only_if_set(())
