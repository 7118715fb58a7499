"""What a case sets out to compare, and what it did compare."""

from typing import Literal, get_args

from llm_parity.records.base import Record, stored_only_if_set
from llm_parity.records.trace import Tap

Level = Literal["none", "text", "outputs", "layers", "blocks"]
LEVELS: tuple[Level, ...] = get_args(Level)
"""From the least to the most."""
_LEVEL_OF_CHECK: dict[str, Level] = {"layers": "blocks", "logits": "outputs", "pooling": "outputs", "tokens": "text"}
OTHER_EXPERTS = "the two sides differ at some positions, where they may only have chosen other experts"
NOT_ASKED = "this run did not ask for it"


def level_of(checks_run: list[str], has_unpaired_blocks: bool = False) -> Level:
    level: Level = next((level for check, level in _LEVEL_OF_CHECK.items() if check in checks_run), "none")
    return "layers" if level == "blocks" and has_unpaired_blocks else level


class Coverage(Record):
    level: Level = "none"
    positions_asked: int | None = 0
    """A request that ends at one of its stops asks for no more. None in reports that did not count positions."""
    positions_compared: int | None = 0
    longest_sequence: int | None = None
    """In tokens, with those that were generated. None where nothing was compared, or the report did not say."""
    paths: tuple[str, ...] = ()
    """The paths through the engine that the requests were seen to take."""
    not_covered: tuple[str, ...] = ()
    """Sentences on what the verdict says nothing about, each with the option that would cover it."""


Arithmetic = Literal[
    "exact",
    "saturating",
    "truncating",
    "power-of-two",
    "roughly",
    "roughly-int8",
    "roughly-fp8",
    "weights-only",
    "unknown",
]
"""What a kernel does to its input. It rounds it `exact`ly as the scheme says, and may be `saturating` besides. Or it
rounds it toward zero, or with scales that are a `power-of-two`, as its weights' then are too. Or `roughly` as the
scheme says, or to 8 bits whatever that says, or not at all."""


class Kernel(Record):
    """What the engine chose for one quantised module."""

    name: str
    arithmetic: Arithmetic
    tensors: tuple[str, ...] = ()
    """Those that it joins. For a KV cache, its attention block."""
    cache: str | None = None
    """The dtype of that cache."""
    experts: str | None = stored_only_if_set(None)
    """The module of a layer's experts, whose tensors it has."""


class Plan(Record):
    """Less than this is never a pass."""

    level: Level
    taps: tuple[Tap, ...] = ()
    """In the order that they run. Below the level `layers`, they are replayed where that works."""
    replayed: tuple[int, ...] = ()
    """The requests whose rows are recorded."""
    probes: bool = False
    """The harness's probes go into the engine, and must work."""
    weights: bool = False
    text: bool = False
    path: bool = True
    """The engine must take the scenario's path."""
    explain: bool = True
    why_no_layers: str | None = None
    why_no_weights: str | None = None
    lens: bool = True
    """The stream can be read through a final norm and the head."""
    rotary: bool = True
    """The engine has a rotary embedding that can be called by itself."""
    unaudited: tuple[str, ...] | None = None
    """Tensors that the engine's structure keeps from the probes. None in captures of version 1: the experts."""
    without_logits: tuple[int, ...] = ()
    """The requests for whose logits there is no room. The top tokens of the engine's API stand in."""
    uncalled_blocks: tuple[str, ...] = ()
    """The engine has them, and did not call them once in a step. They are judged with their layers."""
    truncating_blocks: frozenset[str] | None = None
    """Those that run a compiled kernel of a build which cuts bits off. None before version 4: any may."""
    kernels: tuple[Kernel, ...] | None = None
    """None where the engine was not asked, or cannot tell."""
    context: int | None = stored_only_if_set(None)
    """The longest sequence that the engine was set up for, where that is known."""
    from_cache: bool = stored_only_if_set(False)
    """The taps are a compiled engine's KV cache and final hidden state. So errors pile up from layer to layer."""
    tower: tuple[str, ...] | None = stored_only_if_set(None)
    """The modules of the vision tower whose outputs are recorded. None where its pixels are not recorded either."""

    @property
    def has_layers(self) -> bool:
        return self.level in ("layers", "blocks")

    @property
    def replays_blocks(self) -> bool:
        """Whether the reference goes on from the engine's own stream in each layer."""
        return self.has_layers and not self.from_cache


class Gap(Record):
    """Something that the harness could not compare. That is no fault of the engine's, and no pass."""

    check: str
    reason: str
    way_out: str = ""
