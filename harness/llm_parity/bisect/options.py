"""The moves from a failing case toward the plainest one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llm_parity.checkpoints.formats import FORMATS
from llm_parity.engines.registry import switches_of_command
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.records.case import Case
from llm_parity.records.workload import Request, Sampling, Workload

Move = Callable[[Case], Case | None]
"""It returns None where it no longer applies."""


def _workload(case: Case) -> Workload:
    assert case.workload is not None
    return case.workload


def _set(case: Case, **changes: Any) -> Case:
    return case.but(workload=_workload(case).but(**changes))


def _each_request(change: Callable[..., Request], case: Case, **changes: Any) -> Case:
    return _set(case, requests=tuple(change(request, **changes) for request in _workload(case).requests))


def _no_adapter(case: Case) -> Case:
    sources = resolve(case)
    if sources.named_an_adapter:
        case = case.but(model=sources.model.source, base=None, revision=None)
    if sources.adapters and sources.reference_adapter:
        case = case.but(reference=None, base=None)
    plain_format = "as-is" if FORMATS[case.format].seeded_adapter else case.format
    case = _set(case, api=tuple(request.but(adapter=None) for request in _workload(case).api))
    return _each_request(Request.but, case.but(adapters=(), format=plain_format), adapter=None)


def _one_adapter(case: Case) -> Case:
    requests = (request.but(adapter=request.adapter and 0) for request in _workload(case).requests)
    return _set(case, requests=tuple(requests))


def _unbatched(case: Case) -> Case:
    workload = _workload(case)
    if workload.pooling:
        return _set(case, pooling=tuple(request.but(batch=at) for at, request in enumerate(workload.pooling)))
    order = [workload.requests[index] for batch in workload.batches() for index in batch]
    return _set(case, requests=tuple(request.with_schedule(batch=at) for at, request in enumerate(order)))


def _without(field: str, key: str, case: Case) -> Case:
    return Case.model_validate(
        {**dict(case), field: {name: value for name, value in getattr(case, field).items() if name != key}}
    )


def moves(case: Case, sets_dtype: bool) -> Iterator[tuple[str, Move]]:
    """Yield moves that each take one option away, with that option's name.

    Those that keep the engine loaded come first.
    """
    workload = _workload(case)
    requests = workload.requests
    if any(request.schedule.aborted for request in requests):
        yield "aborts", partial(_each_request, Request.with_schedule, aborted=False)
    if any(request.schedule.arrives_at for request in requests):
        yield "arrivals", partial(_each_request, Request.with_schedule, arrives_at=0)
    if any(request.schedule.step_tokens for request in requests):
        yield "chunked-prefill", partial(_each_request, Request.with_schedule, step_tokens=None)
    if workload.cache_tokens:
        yield "cache pressure", partial(_set, cache_tokens=None)
    if any(request.schedule.beside_adapters for request in requests):
        yield "other adapters", partial(_each_request, Request.with_schedule, beside_adapters=False)
    if any(len(batch) > 1 for batch in workload.batches()):
        yield "batching", _unbatched
    if workload.warm_cache:
        yield "prefix-cache", partial(_set, warm_cache=False)
    if any(request.sampling.temperature for request in requests):
        yield "sampling", partial(_each_request, Request.with_task, sampling=Sampling())
    if any(request.task.stop or request.task.stop_at_eos for request in requests):
        yield "stopping", partial(_each_request, Request.with_task, stop=(), stop_at_eos=False)
    if any(request.task.prompt_logprobs for request in requests):
        yield "prompt-logprobs", partial(_each_request, Request.with_task, prompt_logprobs=False)
    if workload.one_adapter_name:
        yield "adapter-reload", partial(_set, one_adapter_name=False)
    if any(request.schedule.in_place for request in requests):
        yield "overwritten adapter", partial(_each_request, Request.with_schedule, in_place=False)
    if workload.speculative:
        yield "speculative", partial(_set, speculative=False)
    if workload.reloaded:
        yield "weight-reload", partial(_set, reloaded=False)
    if workload.compiled:
        yield "compiled", partial(_set, compiled=False)
    if workload.chunk_tokens:
        yield "chunked-prefill", partial(_set, chunk_tokens=None)
    if max(workload.adapters, default=0) > 0:
        yield "second adapter", _one_adapter
    if workload.adapters or case.adapters or FORMATS[case.format].seeded_adapter:
        yield "adapter", _no_adapter
    plainest = "gguf" if FORMATS[case.format].gguf else "as-is"
    if case.format != plainest and not FORMATS[case.format].seeded_adapter:
        yield f"format={case.format}", lambda current: current.but(format=plainest)
    yield from switches_of_command(case)
    for key in case.engine_args:
        yield f"engine-arg {key}", partial(_without, "engine_args", key)
    if sets_dtype and case.dtype != "float32":
        yield f"dtype={case.dtype}", lambda current: current.but(dtype="float32")
    for key in case.engine_env:
        yield f"engine-env {key}", partial(_without, "engine_env", key)
