"""The calls that the worker takes, and its replies. Those for the probes are in `probes.messages`."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from .probes.messages import StartRecording
from .wire import Call, Message, Result


@dataclass(frozen=True)
class Returned(Message, Generic[Result]):
    value: Result


@dataclass(frozen=True)
class Raised(Message):
    error: str
    whose: Literal["arguments", "worker", "engine"]
    reusable: bool
    """The worker can load another model."""
    remote: bool = False
    """The engine has processes of its own, so the cause may be only in the log."""


@dataclass(frozen=True)
class Exited(Message):
    code: int


Reply = Returned[Any] | Raised | Exited


@dataclass(frozen=True)
class Greeting(Message):
    """The first reply, sent once the engine is imported. It says which build that is."""

    version: str
    commit: str | None
    code_hash: str
    libraries: dict[str, str]
    build: str | None = None
    plugins: list[str] = field(default_factory=list)
    inherited: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServeArguments(Message):
    """A serve command, as the engine's own parser reads it."""

    arguments: dict[str, Any]
    """The model, and all that the command and its config file set."""
    flags: dict[str, list[str]]
    """The words that set each of those, but for the model."""
    greeting: Greeting
    hashes: dict[str, str]
    has_command: bool
    """The program `vllm` can start. It cannot in a build that is installed under another name."""


@dataclass(frozen=True)
class HashArguments(Call[dict[str, str]]):
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Loaded(Message):
    device: str
    compiled: bool
    settings: dict[str, Any]
    """What the worker set beyond its arguments."""
    left_out: list[str] = field(default_factory=list)
    """Arguments of the harness's that this release does not have."""
    context: int | None = None
    """The longest sequence that it takes, where it has a limit."""
    most_images: int = 0
    """In one prompt."""


@dataclass(frozen=True)
class Load(Call[Loaded]):
    arguments: dict[str, Any]
    user_arguments: list[str]
    """The names of those that the user gave."""
    adapters: list[str]


@dataclass(frozen=True)
class ReloadWeights(Call[None]):
    folder: str


Parsed = tuple[str, str, list[tuple[str, str]]]
"""Content, reasoning, and each call's name and arguments."""


@dataclass(frozen=True)
class ParseWithEach(Call[dict[str, Parsed]]):
    """Answered with what each of a server's parsers reads in a reply, by the flag that chooses it."""

    body: dict[str, Any]
    token_ids: list[int]


@dataclass(frozen=True)
class SamplingDefaults(Call[dict[str, Any]]):
    """Answered with those that a server applies to a request without its own."""


@dataclass(frozen=True)
class Unload(Call[bool]):
    """Answered with whether the worker can load another model."""


@dataclass(frozen=True)
class Sampling(Message):
    temperature: float
    top_p: float
    top_k: int | None
    seed: int

    @property
    def filters(self) -> dict[str, Any]:
        """The fields that shape the distribution, by the names that vLLM and transformers share."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "seed"}


@dataclass(frozen=True)
class Request(Message):
    """The fields mean what those of `records.workload.Request` and its parts do."""

    token_ids: list[int]
    adapter: int | None
    max_tokens: int
    sampling: Sampling
    stop: list[str]
    stop_at_eos: bool
    prompt_logprobs: bool
    batch: int
    arrives_at: int
    aborted: bool
    in_place: bool
    step_tokens: int | None
    messages: list[dict[str, Any]] | None = None
    """For a prompt with images, in place of the tokens."""
    text: str | None = None
    images: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Completion(Message):
    token_ids: list[int]
    text: str | None
    top: list[list[tuple[int, float]]]
    """For each step, tokens with their log-probabilities."""
    finish: str
    cached_tokens: int | None = None
    prompt_logprobs: list[float] = field(default_factory=list)
    preemptions: int = 0
    prompt_ids: list[int] | None = None


@dataclass(frozen=True)
class Generate(Call[list[Completion]]):
    requests: list[Request]
    warm_cache: bool
    one_adapter_name: bool
    cache_tokens: int | None
    recording: StartRecording | None

    @property
    def wants_logprobs(self) -> bool:
        """Forcing a token overwrites the logits."""
        return self.recording is None or self.recording.forced_tokens is None


@dataclass(frozen=True)
class PoolingBatch(Message):
    indexes: list[int]
    texts: list[str]
    queries: list[str | None]
    is_too_long: bool


@dataclass(frozen=True)
class Pooled(Message):
    index: int
    values: list[float]
    token_ids: list[int]


@dataclass(frozen=True)
class Pool(Call[list[Pooled]]):
    task: str
    batches: list[PoolingBatch]
    recording: StartRecording | None


@dataclass(frozen=True)
class Tokenised(Message):
    texts: list[list[int] | str]
    chats: list[list[int] | str]
    """A string is the error that the chat raised."""
    stop_tokens: list[int]
    sampling_defaults: dict[str, Any] | None = None


@dataclass(frozen=True)
class Tokenise(Call[Tokenised]):
    texts: list[str]
    chats: list[dict[str, Any]]
    """Each as the body of an API request has it."""
    stop_candidates: list[int]
