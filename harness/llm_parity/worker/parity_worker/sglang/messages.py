"""The calls that go to each of SGLang's schedulers, beside those for the probes."""

from dataclasses import dataclass

from ..probes.messages import ProbeCall
from ..wire import Message


@dataclass(frozen=True)
class RunnerInfo(Message):
    device: str
    dtype: str
    has_graphs: bool
    attention_backend: str


@dataclass(frozen=True)
class DescribeRunner(ProbeCall[RunnerInfo]):
    pass


@dataclass(frozen=True)
class PlanTraffic(ProbeCall[None]):
    """How the next batch of requests is to be scheduled. Requests are named by their ids."""

    arrivals: dict[str, int]
    aborted_after: dict[str, int]
    step_tokens: int | None
    retracts: bool
    seed: int
