"""Scenario: evidence that the engine really took the path that the scenario names."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from llm_parity.checks.result import CheckResult, not_run
from llm_parity.records.finding import info
from llm_parity.records.measurements import Measurements
from llm_parity.records.trace import Generated, Reload, Steps
from llm_parity.records.workload import Workload


@dataclass(frozen=True)
class Run:
    workload: Workload
    completions: list[Generated]
    steps: Steps
    measured: Measurements
    compiled: bool | None
    reload: Reload | None = None


Shown = tuple[object, str]
"""Whether the path was taken, and what was seen."""


def _generated(run: Run) -> Shown:
    count = sum(len(completion.token_ids) for completion in run.completions)
    return count, f"{len(run.workload.requests)} requests generated {count} tokens"


def _long(run: Run) -> Shown:
    last = max((len(run.workload.requests[p.request].token_ids) + p.index for p in run.measured.positions), default=0)
    return last, f"tokens were compared up to position {last:,}"


def _stop(run: Run) -> Shown:
    count = sum(completion.finish == "stop" for completion in run.completions)
    return count, f"{count} of {len(run.completions)} requests ended at a stop"


def _most_in_flight(run: Run) -> int:
    return max(completion.in_flight for completion in run.completions)


def _batch(run: Run) -> Shown:
    if not run.steps:
        at_once = _most_in_flight(run)
        return at_once > 1, f"the server had from 1 to {at_once} requests at once"
    sizes = [len(step) for step in run.steps]
    return min(sizes) == 1 < max(sizes), f"steps held from {min(sizes)} to {max(sizes)} requests"


def _prefix_cache(run: Run) -> Shown:
    if _most_in_flight(run) and all(completion.cached_tokens is None for completion in run.completions):
        return len(
            run.workload.batches()
        ) > 1, "a prefix was sent again. The server does not say what its cache supplied"
    counts = [completion.cached_tokens or 0 for completion in run.completions]
    return max(counts) and not min(counts), f"the cache supplied {counts} tokens to the requests"


def _chunked_prefill(run: Run) -> Shown:
    lengths = [len(request.token_ids) for request in run.workload.requests]
    chunks = Counter(request for step in run.steps for request, start, _ in step if start < lengths[request])
    most = max(chunks.values(), default=0)
    return most > 1, f"a prompt was prefilled in up to {most} chunks"


def _mixed_adapters(run: Run) -> Shown:
    if _most_in_flight(run):
        mixed = [at for at in run.workload.beside_other_adapters() if run.completions[at].in_flight > 1]
        return mixed, f"{len(mixed)} requests reached the server while it had one for another adapter"
    most = max((len({run.workload.requests[at].adapter for at, _, _ in step}) for step in run.steps), default=0)
    return most > 1, f"one step served up to {most} of the base and its adapters"


def _sampled(run: Run) -> Shown:
    drawn = [position for position in run.measured.positions if position.draw]
    others = sum(position.margin > 0 for position in drawn)
    return others, f"{others} of {len(drawn)} sampled tokens were not the likeliest"


def _compiled(run: Run) -> Shown:
    return run.compiled, f"the engine's config has compilation {'on' if run.compiled else 'off'}"


def _prompt_logprobs(run: Run) -> Shown:
    count = len(run.measured.prompt_errors)
    return count, f"{count} prompt tokens had their log-probabilities compared"


def _adapter_reload(run: Run) -> Shown:
    cached = max(completion.cached_tokens or 0 for completion in run.completions)
    how = (
        " and was written over its files" if any(request.schedule.in_place for request in run.workload.requests) else ""
    )
    return len(run.workload.adapters) > 1, f"an adapter took another's name{how}; {cached} tokens came from the cache"


def _speculative(run: Run) -> Shown:
    """Count the speculative tokens.

    Where a request's next step begins shows how many drafts were kept. So those of its last step do not count.
    """
    spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for request, start, count in (span for step in run.steps for span in step):
        spans[request].append((start, count))
    accepted = rejected = 0
    for request, request_spans in spans.items():
        for (start, count), (following, _) in pairwise(request_spans):
            if len(run.workload.requests[request].token_ids) <= start < following:
                accepted += following - start - 1
                rejected += start + count - following
    return accepted and rejected, f"{accepted} drafted tokens were accepted, and {rejected} rejected"


def _pressure(run: Run) -> Shown:
    if in_flight := _most_in_flight(run):
        return in_flight > 1, f"the server had up to {in_flight} requests at once. It does not show preemptions"
    lasts = {request: number for number, step in enumerate(run.steps) for request, _, _ in step}
    firsts = {request: number for number, step in reversed(list(enumerate(run.steps))) for request, _, _ in step}
    # Not every engine puts a new prompt into one step with requests that decode.
    joined = sum(any(firsts[other] < number <= lasts[other] for other in firsts) for number in firsts.values())
    aborted = sum(completion.finish == "abort" for completion in run.completions)
    preempted = sum(completion.preemptions > 0 for completion in run.completions)
    shown = f"{joined} requests joined others that were running, {aborted} were aborted, "
    return joined and aborted and preempted, shown + f"and {preempted} were preempted and resumed"


def _multi_turn(run: Run) -> Shown:
    turns, cached = run.workload.requests, [completion.cached_tokens for completion in run.completions]
    shown = f"{len(turns)} turns had prompts of {[len(turn.token_ids) for turn in turns]} tokens"
    if None in cached:
        return len(turns) > 1, f"{shown}. The engine does not say what its cache supplied"
    return any(cached[1:]), f"{shown}, and the cache supplied {cached}"


def _weight_reload(run: Run) -> Shown:
    if run.reload is None:
        return False, "no weights were reloaded"
    probed = run.reload.changed + len(run.reload.unchanged)
    return (
        True,
        f"the engine served other weights first, and the reload changed {run.reload.changed} of {probed} tensors",
    )


def _images(run: Run) -> Shown:
    count = sum(len(request.chat.images) for request in run.workload.requests if request.chat)
    return count, f"{len(run.workload.with_images)} prompts had {count} images"


_EVIDENCE: dict[str, Callable[[Run], Shown]] = {
    "long": _long,
    "images": _images,
    "stop": _stop,
    "batch": _batch,
    "prefix-cache": _prefix_cache,
    "chunked-prefill": _chunked_prefill,
    "mixed-adapters": _mixed_adapters,
    "sampled": _sampled,
    "compiled": _compiled,
    "prompt-logprobs": _prompt_logprobs,
    "adapter-reload": _adapter_reload,
    "speculative": _speculative,
    "pressure": _pressure,
    "multi-turn": _multi_turn,
    "weight-reload": _weight_reload,
}


def took_path(name: str, run: Run) -> bool:
    return bool(_EVIDENCE[name](run)[0])


def check_scenario(name: str, run: Run) -> CheckResult:
    taken, shown = _EVIDENCE.get(name, _generated)(run)
    if not taken:
        return not_run("scenario", f"the engine did not take the {name} path: {shown}")
    return CheckResult("scenario", [info("scenario", "path-taken", f"{name}: {shown}.")])
