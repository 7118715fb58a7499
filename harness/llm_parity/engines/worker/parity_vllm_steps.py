"""Which rows each step computes. vLLM has two model runners, which keep that in different places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from parity_host import Step, Undo, wrap


def _first_runner(runner: Any, scheduled: Any, prepared: Any) -> list[tuple[str, int, int]]:
    batch = runner.input_batch
    return [
        (name, int(batch.num_computed_tokens_cpu[at]), int(scheduled.num_scheduled_tokens[name]))
        for at, name in enumerate(batch.req_ids)
    ]


def _second_runner(runner: Any, scheduled: Any, prepared: Any) -> list[tuple[str, int, int]]:
    starts, positions = prepared.query_start_loc_np.tolist(), prepared.positions.tolist()
    return [(name, positions[starts[at]], starts[at + 1] - starts[at]) for at, name in enumerate(prepared.req_ids)]


def watch_steps(runner: Any, on_step: Callable[[Callable[[], Step]], None]) -> Undo:
    """Calls `on_step` before each step, with a way to get its rows."""
    second = hasattr(runner, "prepare_inputs")
    name, read = ("prepare_inputs", _second_runner) if second else ("_prepare_inputs", _first_runner)

    def prepare(original: Callable[..., Any], scheduled: Any, *rest: Any, **options: Any) -> Any:
        prepared = original(scheduled, *rest, **options)
        drafts = scheduled.scheduled_spec_decode_tokens
        on_step(lambda: [(*rows, len(drafts.get(rows[0], ()))) for rows in read(runner, scheduled, prepared)])
        return prepared

    return wrap(runner, name, prepare)
