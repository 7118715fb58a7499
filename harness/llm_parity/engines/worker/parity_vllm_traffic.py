"""Drives vLLM a step at a time, so that requests can arrive, be aborted and run short of cache while others decode."""

from __future__ import annotations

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
    """None where it is in another process."""
    return getattr(getattr(engine.engine_core, "engine_core", None), "scheduler", None)


@contextlib.contextmanager
def _cache_of(scheduler: Any, tokens: int | None) -> Iterator[list[Any]]:
    """Takes the other blocks, as other users' requests would. So one loaded engine serves for any size of cache."""
    if scheduler is None or tokens is None:
        yield []
        return
    pool, left = scheduler.kv_cache_manager.block_pool, -(-tokens // scheduler.cache_config.block_size)
    taken = pool.get_new_blocks(max(0, pool.get_num_free_blocks() - left))
    try:
        yield taken
    finally:
        pool.free_blocks(taken)


def run_traffic(engine: Any, arrivals: list[Arrival], cache_tokens: int | None) -> None:
    """Each arrival gets its last output."""
    scheduler, by_name, idle = _scheduler_of(engine), {one.name: one for one in arrivals}, 0
    with _cache_of(scheduler, cache_tokens) as taken:
        for step in itertools.count():
            for one in (one for one in arrivals if one.step == step):
                known_as = engine.add_request(one.name, one.prompt, one.sampling, lora_request=one.adapter)
                one.scheduled = scheduler and scheduler.requests.get(known_as or one.name)
            if not engine.has_unfinished_requests():
                if all(one.step <= step for one in arrivals):
                    return
                continue
            outputs = engine.step()
            for output in outputs:
                one = by_name[output.request_id]
                one.output = output
                if one.abort_after and len(output.outputs[0].token_ids) >= one.abort_after and not output.finished:
                    engine.abort_request([one.name])
            idle = 0 if outputs else idle + 1
            if taken and idle >= _IDLE_STEPS:  # Not even one request fits, and the engine would wait for ever.
                scheduler.kv_cache_manager.block_pool.free_blocks([taken.pop()])
                idle = 0
