"""The calls that go to each rank's probes, and what they answer. Modules have the engine's names here."""

from dataclasses import dataclass, field
from typing import Generic, Literal

from ..wire import Call, Message, Result


@dataclass(frozen=True)
class Answer(Message, Generic[Result]):
    value: Result


@dataclass(frozen=True)
class NotApplicable(Message):
    """The engine is built so that this probe cannot apply."""

    reason: str


@dataclass(frozen=True)
class Failed(Message):
    """The probe raised. That is never the engine's fault, and never a pass."""

    error: str


ProbeReply = Answer[Result] | NotApplicable | Failed


class ProbeCall(Call[list[ProbeReply[Result]]]):
    """It gets a reply from each rank, in the order of the ranks."""


DeclaredArithmetic = Literal[
    "exact", "truncating", "power-of-two", "roughly", "roughly-int8", "roughly-fp8", "weights-only", "unknown"
]


@dataclass(frozen=True)
class KernelInfo(Message):
    """A quantised kernel, and its arithmetic as far as it declares that."""

    name: str
    arithmetic: DeclaredArithmetic
    is_experts: bool = False
    kv_dtype: str | None = None
    """For attention with a quantised KV cache."""


@dataclass(frozen=True)
class ModuleInfo(Message):
    tensors: list[str] = field(default_factory=list)
    length: int | None = None
    """Of a list of modules."""
    is_matrix: bool = False
    pieces: int = 0
    """How many projections a fused matrix keeps apart."""
    is_partial: bool = False
    """Its output is one rank's term of a sum."""
    may_be_partial: bool = False
    """Its block may leave the sum over the ranks to its caller. The harness then adds the ranks' rows up."""
    runs_experts: bool = False
    """It runs experts, and sums their terms over the ranks."""
    is_rotary: bool = False
    kernel: KernelInfo | None = None


@dataclass(frozen=True)
class Naming(Message):
    """How the engine's names for tensors follow from those in the files."""

    packed: dict[str, list[str]] = field(default_factory=dict)
    """The projections that the engine fuses into each of these."""
    mapped: dict[str, tuple[str, int | None] | None] = field(default_factory=dict)
    """The name and the piece that the engine's loader gives a tensor."""
    renamed_endings: dict[str, str] = field(default_factory=dict)
    """For tensors that loaders rename in code, and not in a table that can be read."""


@dataclass(frozen=True)
class ModuleTree(Message):
    modules: dict[str, ModuleInfo]
    naming: Naming


@dataclass(frozen=True)
class DescribeModules(ProbeCall[ModuleTree]):
    tensors: list[str]
    """Names in the files, for `Naming.mapped`."""


@dataclass(frozen=True)
class TapPoint(Message):
    """Where in the engine the rows of one tap are."""

    key: str
    module: str
    part: str
    piece: int | None = None
    adds_residual: bool = False
    may_be_partial: bool = False

    @property
    def is_read_after_step(self) -> bool:
        """It is in the KV cache, or is the final hidden state. So it needs no hook within a compiled graph."""
        return self.part.startswith("cached-") or self.part == "final"


@dataclass
class TapCalls(Message):
    """What happened at a tap in one short step."""

    count: int = 0
    width: int = 0
    heads: int = 0
    """Where the rows are split by head."""
    gets_last_output: bool = False
    adds_residual: bool = False
    kernels_before: int = 0
    """How many kernels that may truncate had run by then."""


@dataclass(frozen=True)
class StartSurvey(ProbeCall[None]):
    taps: list[TapPoint]


@dataclass(frozen=True)
class Survey(ProbeCall[dict[str, TapCalls]]):
    """Run one short step, and see which taps work. Answered by key, in the order that they were reached."""

    taps: list[TapPoint]


@dataclass(frozen=True)
class CheckReaders(ProbeCall[list[ProbeReply[None]]]):
    """Say which of these taps can be read after a step."""

    taps: list[TapPoint]


@dataclass(frozen=True)
class StartRecording(ProbeCall[None]):
    """The fields mean what those of the harness's `TraceRequest` do."""

    folder: str
    taps: list[TapPoint]
    requests: list[int] | None
    without_logits: list[int]
    forced_tokens: list[list[int]] | None
    replacements: str | None
    prompt_lengths: list[int]
    with_images: list[int] = field(default_factory=list)
    """The requests that have any."""
    tower: dict[str, str] | None = None
    """The engine's module for each of the tower's that is recorded."""


@dataclass(frozen=True)
class ExpectRequests(ProbeCall[None]):
    indexes: dict[str, int]
    """By a part of the engine's request id, between dashes. Rows of any other request are never recorded."""


@dataclass(frozen=True)
class Finish(ProbeCall[dict[str, TapCalls] | None]):
    """End the survey or the recording, and take its hooks out."""


@dataclass(frozen=True)
class MultiplyMatrix(Message):
    module: str
    picked_columns: int = 0
    """So many more rows each pick out one column."""
    by_parameter: bool = False
    """Multiply by the parameter itself, and not through the layer's kernel."""


@dataclass(frozen=True)
class MultiplySample(Message):
    """With rows like a model's own, which show a kernel's arithmetic."""

    module: str


@dataclass(frozen=True)
class ReadBias(Message):
    module: str


@dataclass(frozen=True)
class ReadValues(Message):
    module: str
    leaf: str
    count: int
    name_in_files: str


@dataclass(frozen=True)
class CountExpertValues(Message):
    module: str


@dataclass(frozen=True)
class RunExperts(Message):
    module: str
    count: int
    width: int


@dataclass(frozen=True)
class Rotate(Message):
    module: str
    heads: int


WeightProbeRequest = MultiplyMatrix | MultiplySample | ReadBias | ReadValues | CountExpertValues | RunExperts | Rotate


@dataclass(frozen=True)
class Response(Message):
    """Part of what one weight probe gave. `output` and `input` name tensors in the rank's file."""

    output: str
    input: str | None = None
    first_row: int = 0
    """Where this rank's outputs begin among those of the whole matrix."""
    columns: tuple[int, int] | None = None
    is_derived: bool = False
    """The engine keeps a function of the stored values, which was inverted."""


@dataclass(frozen=True)
class RankWeights(Message):
    rank: int
    file: str
    replies: list[ProbeReply[list[Response]]]


@dataclass(frozen=True)
class CheckWeightProbes(ProbeCall[list[ProbeReply[None]]]):
    """Say which of these apply to the loaded model, and compute nothing."""

    requests: list[WeightProbeRequest]
    ranks: int


@dataclass(frozen=True)
class ProbeWeights(ProbeCall[RankWeights]):
    requests: list[WeightProbeRequest]
    ranks: int
    folder: str
    positions: list[int]
    """Those at which rotary embeddings are probed."""
    adapter: int | None
    """Where each matrix is to give only what this adapter adds."""
