"""Makes SGLang's scheduler take a batch the same way every time, though its requests come from another process."""

import sys
from typing import Any

import torch
from sglang.srt.managers.io_struct import AbortReq


class Traffic:
    """Holds requests until all have come, and lets each in at its step. It is out of the way once all have ended."""

    def __init__(
        self,
        scheduler: Any,
        arrivals: dict[str, int],
        aborted_after: dict[str, int],
        step_tokens: int | None,
        retracts: bool,
        seed: int,
    ) -> None:
        self._scheduler, self._arrivals, self._aborted_after = scheduler, arrivals, dict(aborted_after)
        self._held: dict[str, Any] = {}
        self._admitted: dict[str, Any] = {}
        self._step = 0
        self._enqueue, self._next_batch = scheduler._add_request_to_queue, scheduler.get_next_batch_to_run
        scheduler._add_request_to_queue, scheduler.get_next_batch_to_run = self._hold, self._begin_step
        self._chunk = scheduler.chunked_prefill_size
        if step_tokens and self._chunk:
            scheduler.chunked_prefill_size = min(self._chunk, max(step_tokens, scheduler.page_size))
        # SGLang admits only what it expects to fit, so a small cache seldom preempts. This is its own switch for that.
        self._switches = vars(sys.modules[type(scheduler).__module__])
        self._retracted = self._switches["TEST_RETRACT"]
        self._switches["TEST_RETRACT"] = self._retracted or retracts
        torch.manual_seed(seed)  # A request's own seed would switch to another sampling kernel.

    def _hold(self, request: Any, *args: Any, **options: Any) -> None:
        if request.rid in self._arrivals and request.rid not in self._admitted:
            self._held[request.rid] = request
        else:
            self._enqueue(request, *args, **options)

    def _begin_step(self, *args: Any, **options: Any) -> Any:
        if len(self._held) + len(self._admitted) == len(self._arrivals):
            self._admit()
            self._abort()
            self._step += 1
            if self._has_nothing_to_do():
                self._leave()
        return self._next_batch(*args, **options)

    def _has_nothing_to_do(self) -> bool:
        return all(request.finished() for request in self._admitted.values())

    def _admit(self) -> None:
        if self._held and self._has_nothing_to_do():  # An idle scheduler would sleep.
            self._step = max(self._step, min(self._arrivals[name] for name in self._held))
        for name, step in self._arrivals.items():
            if name in self._held and step <= self._step:
                self._admitted[name] = self._held.pop(name)
                self._enqueue(self._admitted[name])

    def _abort(self) -> None:
        for name, request in self._admitted.items():
            if name in self._aborted_after and len(request.output_ids) >= self._aborted_after[name]:
                del self._aborted_after[name]
                self._scheduler.abort_request(AbortReq(rid=name))

    def _leave(self) -> None:
        scheduler = self._scheduler
        scheduler._add_request_to_queue, scheduler.get_next_batch_to_run = self._enqueue, self._next_batch
        scheduler.chunked_prefill_size, self._switches["TEST_RETRACT"] = self._chunk, self._retracted
