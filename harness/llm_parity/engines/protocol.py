"""What the runner asks of every engine."""

import re
import signal
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.lacking import remedy_for
from llm_parity.records.api import ApiAnswers, ApiRequest
from llm_parity.records.case import Case
from llm_parity.records.coverage import Kernel
from llm_parity.records.finding import Verdict
from llm_parity.records.internals import Internals, WeightProbe
from llm_parity.records.pooling import Pooled
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import ApiBehaviour, Output, Reload, Remedies, Tap, TextQuery, TextReply, Trace, ranks_in
from llm_parity.records.workload import Workload
from llm_parity.system import secrets
from llm_parity.system.processes import describe_exit

_UNSUPPORTED = re.compile(
    r"not (yet |currently )?(be )?support|only supports|NotImplementedError|Unknown quantization method|"
    r"unknown model architecture|(?-i:Unsupported) ",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(r"\b[\w.]*(?:Error|Exception): .*|^\w+Error$|\berror\b(?!\.?$).*")
_ENDING = re.compile(r"\w+(Error|Exception)\b|SIG[A-Z]+")
_KILLS_ITSELF = re.compile(r"hit an exception|Received sigquit|SIGQUIT received")
_HARMLESS = re.compile(r"WARN|Warning:|\b(INFO|DEBUG)\b|Ignore import error")


class EngineFailure(Exception):
    """The engine gave no answer. This is a verdict on the case, and the run goes on."""

    def __init__(self, verdict: Verdict, message: str, ending: str | None = None) -> None:
        """`message` has the engine's own words, which name its exception unless `ending` says otherwise."""
        super().__init__(secrets.scrub_engine_output(message))
        named = _ENDING.search(message)
        self.verdict, self.ending = verdict, ending or (named[0] if named else None)

    @classmethod
    def judged(cls, otherwise: Verdict, message: str, log: str = "") -> "EngineFailure":
        """Return the failure with its verdict.

        A refusal, and a lack of memory or of a tool, are not faults of the engine. `log` may hold the cause.
        """
        if remedy := remedy_for(f"{message}\n{log}"):
            return cls("inconclusive", f"{remedy} {message}")
        return cls("unsupported" if _UNSUPPORTED.search(message) else otherwise, message)

    @classmethod
    def of_own_code(cls, doing: str, error: str) -> "EngineFailure":
        way_out = remedy_for(error) or "Use a release that docs/engines.md lists, or upgrade llm-parity."
        return cls(
            "inconclusive",
            f"llm-parity's own code does not fit this engine, and failed while {doing}: {error} {way_out}",
        )


class ProbeFailure(Exception):
    """A probe does not fit the engine, which itself works."""


def _lines(log: Path, start: int) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2**20))
        return secrets.scrub_engine_output(file.read().decode(errors="replace")).splitlines()


def _errors(lines: list[str]) -> list[str]:
    """Return the error lines, without mere warnings: an engine logs a whole traceback for each optional package."""
    return [match[0] for line in lines if not _HARMLESS.search(line) and (match := _ERROR_LINE.search(line))]


def how_it_ended(code: int, log: Path, start: int = 0) -> str:
    """SGLang kills its own processes when one of them fails, which is no sign of a lack of memory."""
    has_killed_itself = code == -signal.SIGKILL and any(map(_KILLS_ITSELF.search, _lines(log, start)))
    return "stopped" if has_killed_itself else describe_exit(code)


def end_of_log(log: Path) -> str:
    return "\n".join(_lines(log, 0))


def all_errors_in_log(log: Path, start: int = 0) -> str:
    return "\n".join(_errors(_lines(log, start)))


def errors_in_log(log: Path, start: int = 0) -> str:
    """Return the engine's own words on why it stopped. The first error is the cause, and the last is how it ended."""
    lines = _lines(log, start)
    errors = _errors(lines)
    telling = list(dict.fromkeys(errors[:1] + errors[-1:])) or [line for line in lines if line.strip()][-1:]
    return " ".join(line.strip()[:500] for line in telling)


@dataclass(frozen=True)
class Traits:
    """What an engine can do, so that no caller need ask which engine it has."""

    name: str
    formats: tuple[str, ...]
    remedies: Remedies
    """With {folder} for the folder that has the right tokenizer, and {stops} for the right stop tokens."""
    on_request: tuple[str, ...] = ()
    """Formats that it may take, though not every engine of its kind does. `all` leaves them out."""
    needs_avx512: tuple[str, ...] = ()
    """Formats for which it has no other kernel on a CPU."""
    needs_gpu: tuple[str, ...] = ()
    """Scenarios and formats that it cannot run on a CPU. There, `all`, suites and matrices leave them out."""
    forced_tokens: bool = False
    """It can be made to decode given tokens, with given rows in place of its own."""
    scheduler: bool = False
    """Its batches, cache, chunks, compiling and each request's adapter can be set and watched."""
    tokenizer_argument: str | None = None
    """The argument that names another folder for its tokenizer and chat template."""
    takes_images: bool = False
    """An engine of this kind may be sent a chat with images."""
    pools: bool = False
    """It may be asked for embeddings and scores."""
    inside_checks: tuple[str, ...] = ()
    """The checks that its probes serve."""
    taps_split_kernels: bool = False
    """A tap may undo a fused kernel, so it is checked without taps too."""
    is_server: bool = False
    """Requests go to it over HTTP."""
    one_at_a_time: bool = False
    """It never has two requests at once."""
    takes_api_chats: bool = True
    """It takes a chat as OpenAI's API has it. Otherwise its caller puts that into the template's form."""
    sets_dtype: bool = False
    """It computes in the dtype that it is given."""
    has_releases: bool = False
    """Its releases can be installed by their version."""
    way_out_of_unpaired_layers: str = ""
    eager_arguments: dict[str, Any] = field(default_factory=dict)
    """Those that switch its compiler and its CUDA graphs off."""
    ranks_argument: str = "tensor_parallel_size"
    """The size of tensor parallelism. An engine without that refuses it."""
    reads_gguf: bool = True
    starts_it: bool = True
    """False for a server that is running already."""
    gguf_only: bool = False
    dtype: str | None = None
    """The precision of its arithmetic, where that cannot be chosen."""
    row_dtype: str | None = None
    """That of the rows at its taps, where it is not the case's."""
    free_gpu_share: float | None = None
    """The part of a GPU's memory that it wants free. None where it is not known to keep all weights on the GPU."""


@dataclass(frozen=True)
class Deployment:
    model: Checkpoint
    original: Checkpoint
    """The model that a GGUF file was made from. For any other, the same."""
    adapters: tuple[Checkpoint, ...]
    revision: str | None
    trust_remote_code: bool
    dtype: str
    quantise_inflight: bool
    context: int
    """The model's own, unless the user set another. An engine may compute by it, whatever the requests' lengths."""
    least_length: int
    """What the workload needs."""
    total_tokens: int
    adapters_at_once: int
    chunk_tokens: int | None
    compiled: bool
    arguments: dict[str, Any]
    """The user's flags, which only the engine reads."""
    config: EngineConfig
    timeout: float
    gpus: tuple[str, ...] = ()
    has_own_kernels: bool = False
    """It is quantised in a way whose arithmetic depends on the kernels that the engine chooses."""
    speculative: bool = False
    has_tower: bool = False
    """The model takes images, and the engine is to load its tower."""
    before_reload: tuple[Checkpoint, Workload] | None = None
    """The engine starts on these weights and runs these requests. Then it gets `model` by its own reload route."""


@dataclass(frozen=True)
class TraceRequest:
    folder: Path
    taps: list[Tap] = field(default_factory=list)
    requests: list[int] | None = None
    """Those whose rows are recorded; all by default."""
    without_logits: list[int] = field(default_factory=list)
    """The requests whose logits are not recorded."""
    forced_tokens: list[list[int]] | None = None
    """The engine decodes these, whatever it would choose."""
    replacements: Path | None = None
    """A safetensors file: for some taps' keys, rows to put in place of the engine's, and `rows` to key them."""
    tower: tuple[str, ...] | None = None
    """The modules of the vision tower to record, beside its pixels."""


@dataclass(frozen=True)
class PairingResult:
    """How far a loaded engine's modules pair with transformers'."""

    taps: list[Tap] = field(default_factory=list)
    """In the order that they run."""
    modules: dict[str, str] = field(default_factory=dict)
    """The engine's own name for each paired module."""
    has_rotary: bool = False
    why_not: str | None = None
    """Where the engine's design rules taps out."""
    unpaired_layers: list[str] = field(default_factory=list)
    """No tap shows the stream as they get it."""
    uncalled_blocks: list[str] = field(default_factory=list)
    truncating_blocks: frozenset[str] | None = frozenset()
    """None where any may."""
    from_cache: bool = False
    """The engine is compiled, so the taps are its KV cache and its final hidden state."""
    tower: tuple[str, ...] = ()
    """The modules of the vision tower that the engine has too."""


@dataclass(frozen=True)
class AuditLimits:
    """The tensors that the probes of the weights cannot show. The engine says so before it runs any request."""

    unreadable: set[str] = field(default_factory=set)
    """No probe applies to them, for a reason in the engine's structure."""
    unpaired: set[str] = field(default_factory=set)
    """The engine has none of a matching name."""


@dataclass(frozen=True)
class Audit:
    """What the probes of the weights gave."""

    internals: Internals
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ChosenKernel:
    """A quantised kernel, with what it declares of its arithmetic."""

    kernel: Kernel
    samples: list[WeightProbe] = field(default_factory=list)
    """For a matrix, its answers to a few rows, which show more than it declares."""


class Vocabulary(Protocol):
    """For engines that take or give text where the harness has token ids."""

    def decode(self, token_ids: list[int], skip_special: bool = False) -> str: ...
    def encode(self, text: str, special: bool = True) -> list[int]: ...


class Runner(Protocol):
    """Runs requests on a loaded model. Each method raises EngineFailure where the engine does not answer."""

    identity: EngineIdentity
    behaviour: ApiBehaviour
    notes: list[str]
    """What the harness had to assume."""
    reload: Reload | None
    context: int | None
    """The longest sequence that it takes. None for a server that does not say."""
    takes_token_ids: bool
    """It takes prompts as token ids, and answers with them."""
    can_truncate: bool
    """It can be asked to cut a text for pooling to the limit."""
    serves_base: bool
    """It takes requests for the base model beside those for the deployment's adapters."""
    other_adapters: list[str]
    """The names of a server's adapters that the deployment does not have."""

    def generate(self, workload: Workload, vocabulary: Vocabulary) -> list[Output]: ...
    def text(self, query: TextQuery) -> TextReply: ...

    def pool(self, workload: Workload) -> list[Pooled]: ...

    @property
    def most_images(self) -> int:
        """How many a prompt may have."""


class TapSource(Protocol):
    """Records the logits, and the activations between modules, while the runner generates."""

    def pair_modules(self) -> PairingResult:
        """Pair the engine's modules with transformers'. It may raise ProbeFailure."""

    def recording(self, workload: Workload, request: TraceRequest) -> AbstractContextManager[None]:
        """Record what the runner computes for `workload` within this context, into `request.folder`."""


class WeightSource(Protocol):
    """Shows the weights as the engine computes with them. Each member may raise ProbeFailure."""

    @property
    def kernels(self) -> list[ChosenKernel]: ...

    @property
    def audit_limits(self) -> AuditLimits: ...

    def audit(self, positions: list[int]) -> Audit:
        """Probe every weight, and the rotary embeddings at these positions."""


class Api(Protocol):
    """A server's OpenAI routes."""

    def ask_api(self, requests: tuple[ApiRequest, ...]) -> ApiAnswers:
        """Send the requests, with their tokens forced where that can be done. It may raise EngineFailure."""


@dataclass(frozen=True)
class LoadedEngine:
    """A loaded model: a runner, and as much of its inside as the engine shows."""

    runner: Runner
    taps: TapSource | None = None
    weights: WeightSource | None = None
    api: Api | None = None
    why_no_taps: str = "a server's API does not show layers or weights"

    def trace(self, workload: Workload, request: TraceRequest, vocabulary: Vocabulary) -> Trace:
        """Generate, and record what `request` asks for where there are taps."""
        with self.taps.recording(workload, request) if self.taps else nullcontext():
            outputs = self.runner.generate(workload, vocabulary)
        ranks = ranks_in(request.folder)
        # Where the API does not say what the cache supplied, a request's first step does.
        starts = {at: start for rank in ranks[:1] for step in reversed(rank.steps) for at, start, _ in step}
        outputs = [
            replace(output, cached_tokens=starts.get(at)) if output.cached_tokens is None else output
            for at, output in enumerate(outputs)
        ]
        return Trace(outputs, ranks)


class Engine(Protocol):
    log: Path
    """What the engine has printed since the last load began."""

    @property
    def traits(self) -> Traits: ...

    def require_ready(self, compiled: bool) -> None:
        """Raise SetupError where the machine lacks something that it needs. It downloads nothing."""

    def warm_up(self, compiled: bool) -> None:
        """Begin slow preparations, and returns at once."""

    def identity(self) -> EngineIdentity:
        """Return as much as is known so far."""

    def identify(self, case: Case, compiled: bool) -> EngineIdentity:
        """Return as much as can be known without loading a model."""

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        """Load a model. Unless `fresh`, it may return the last one again, if that is the same deployment."""

    def unload(self) -> None: ...
    def close(self) -> None: ...
