"""Drives vLLM a step at a time, so that requests can arrive, be aborted and run short of cache while others decode."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_IDLE_STEPS = 8


@dataclass
class Arrival:
    name: str
    prompt: dict[str, Any]
    sampling: Any
    adapter: Any
    step: int
    abort_after: int | None
    output: Any = None
    scheduled: Any = None
    """The scheduler's own record of it."""

    @property
    def preemptions(self) -> int:
        return int(getattr(self.scheduled, "num_preemptions", 0))


def _scheduler_of(engine: Any) -> Any:
    """Return None where it is in another process."""
    return getattr(getattr(engine.engine_core, "engine_core", None), "scheduler", None)


@contextlib.contextmanager
def _cache_of(scheduler: Any, tokens: int | None) -> Iterator[list[Any]]:
    """Take the other blocks, as other users' requests would. So one loaded engine serves for any size of cache."""
    if scheduler is None or tokens is None:
        yield []
        return
    pool, left = scheduler.kv_cache_manager.block_pool, -(-tokens // scheduler.cache_config.block_size)
    taken = pool.get_new_blocks(max(0, pool.get_num_free_blocks() - left))
    try:
        yield taken
    finally:
        pool.free_blocks(taken)


def _step(engine: Any, scheduler: Any, tokens: int | None) -> list[Any]:
    """Take a step in which only so many tokens are left, as if other users' requests had the rest.

    An engine that does not split prompts there schedules nothing, and then gets a whole step.
    """
    if scheduler is None or tokens is None:
        return list(engine.step())

    def computed() -> list[int]:
        return [request.num_computed_tokens for request in scheduler.requests.values()]

    usual, before = scheduler.max_num_scheduled_tokens, computed()
    scheduler.max_num_scheduled_tokens = min(usual, tokens)
    try:
        outputs = engine.step()
    finally:
        scheduler.max_num_scheduled_tokens = usual
    return list(outputs if outputs or computed() != before else engine.step())


def run_traffic(engine: Any, arrivals: list[Arrival], cache_tokens: int | None, step_tokens: int | None) -> None:
    """Run the arrivals, and give each its last output."""
    scheduler, by_name, idle = _scheduler_of(engine), {arrival.name: arrival for arrival in arrivals}, 0
    with _cache_of(scheduler, cache_tokens) as taken:
        for step in itertools.count():
            for arrival in [arrival for arrival in arrivals if arrival.step == step]:
                known_as = engine.add_request(
                    arrival.name, arrival.prompt, arrival.sampling, lora_request=arrival.adapter
                )
                arrival.scheduled = scheduler and scheduler.requests.get(known_as or arrival.name)
            if not engine.has_unfinished_requests():
                if all(arrival.step <= step for arrival in arrivals):
                    return
                continue
            outputs = _step(engine, scheduler, step_tokens)
            for output in outputs:
                arrival = by_name[output.request_id]
                arrival.output = output
                if (
                    arrival.abort_after
                    and len(output.outputs[0].token_ids) >= arrival.abort_after
                    and not output.finished
                ):
                    engine.abort_request([arrival.name])
            idle = 0 if outputs else idle + 1
            if taken and idle >= _IDLE_STEPS:  # Not even one request fits, and the engine would wait for ever.
                scheduler.kv_cache_manager.block_pool.free_blocks([taken.pop()])
                idle = 0
