"""Shrinks a workload to the fewest requests, prompt tokens and decode steps."""

import contextlib
import functools
from collections.abc import Callable

from llm_parity.bisect.images import smaller_prompts
from llm_parity.bisect.search import fewest, least
from llm_parity.errors import InputError
from llm_parity.records.api import ApiRequest
from llm_parity.records.workload import Request, Workload
from llm_parity.reference.images import ReferenceProcessor

Fails = Callable[[str, Workload], bool]


class Shrinker:
    """`best` always fails, so a search that is cut short still has a result."""

    def __init__(self, workload: Workload, fails: Fails) -> None:
        self.best, self._fails = workload, fails

    def _accepts(self, change: str, requests: list[Request]) -> bool:
        return self._takes(change, self.best.but(requests=tuple(requests)))

    def _takes(self, change: str, candidate: Workload) -> bool:
        if candidate != self.best and not self._fails(change, candidate):
            return False
        self.best = candidate
        return True

    def _cap(self, what: str, high: int, cut: Callable[[Request, int], Request], only: int | None = None) -> None:
        start = self.best.requests
        whose = "" if only is None else f" in request {only}"

        @functools.cache
        def holds(size: int) -> bool:
            requests = [cut(request, size) if only in (None, at) else request for at, request in enumerate(start)]
            return self._accepts(f"at most {size} {what}{whose}", requests)

        # If one less is too few, it is as small as it gets, and a search would be wasted.
        if high > 1 and not holds(1) and holds(high - 1):
            least(high - 1, holds)

    def _keep_one_part(self, suspected: list[str]) -> None:
        requests = self.best.requests
        for part in dict.fromkeys([*suspected, *self.best.parts]):
            kept = [request for request in requests if request.part == part]
            if kept and self._accepts(f"only the part {part!r}", kept):
                return

    def _shrink_api(self) -> None:
        def takes(change: str, api: list[ApiRequest]) -> bool:
            return self._takes(change, self.best.but(api=tuple(api)))

        if not self.best.api or takes("no request to the API", []):
            return
        self._accepts("one token beside the API", [_start_of_prompt(_fewer_steps(self.best.requests[0], 1), 1)])
        request, *others = fewest(self.best.api, lambda kept: takes(f"{len(kept)} requests to the API", kept))
        if not others and request.feature != "sampling":  # A sampler shows less in fewer draws.
            fewest(
                request.variants, lambda kept: takes(f"sent in {len(kept)} ways", [request.but(variants=tuple(kept))])
            )

    def shrink_images(self, processor: ReferenceProcessor) -> None:
        for at in self.best.with_images:
            with contextlib.suppress(InputError):  # The processor may refuse so small an image.
                while self._takes_smaller_prompt(at, processor):
                    pass

    def _takes_smaller_prompt(self, at: int, processor: ReferenceProcessor) -> bool:
        requests = self.best.requests
        return any(
            smaller != requests[at]
            and self._accepts(f"{change} in request {at}", [*requests[:at], smaller, *requests[at + 1 :]])
            for change, smaller in smaller_prompts(requests[at], processor)
        )

    def shrink(self, suspected_parts: list[str] | None = None) -> Workload:
        self._shrink_api()
        self._keep_one_part(suspected_parts or [])
        # Whole-batch cuts come first: they make every later trial quick, and they keep shared prefixes shared.
        self._cap("steps", max(request.max_tokens for request in self.best.requests), _fewer_steps)
        self._cap("prompt tokens", max(len(request.token_ids) for request in self.best.requests), _start_of_prompt)
        fewest(self.best.requests, lambda kept: self._accepts(f"{len(kept)} requests", kept))
        self._cap(
            "steps before an arrival", max(request.schedule.arrives_at for request in self.best.requests), _sooner
        )
        several = len(self.best.requests) > 1
        for at in range(len(self.best.requests)):
            if several:
                self._cap("steps", self.best.requests[at].max_tokens, _fewer_steps, at)
            self._cap("prompt tokens", len(self.best.requests[at].token_ids), _start_of_prompt, at)
            self._cap("last prompt tokens", len(self.best.requests[at].token_ids), _end_of_prompt, at)
        return self.best


def _fewer_steps(request: Request, size: int) -> Request:
    return request.with_task(max_tokens=min(request.max_tokens, size))


def _sooner(request: Request, step: int) -> Request:
    return request.with_schedule(arrives_at=min(request.schedule.arrives_at, step))


def _start_of_prompt(request: Request, size: int) -> Request:
    return request if request.chat else request.with_prompt(request.token_ids[:size])


def _end_of_prompt(request: Request, size: int) -> Request:
    return request if request.chat else request.with_prompt(request.token_ids[-size:])
