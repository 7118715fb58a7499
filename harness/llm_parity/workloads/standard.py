"""The default workload. Its parts come from the model and from what the engine can do, and each has its own batches."""

from collections.abc import Callable
from dataclasses import replace

from llm_parity.records.workload import Request, Workload
from llm_parity.workloads.api.features import api_requests
from llm_parity.workloads.material import CACHE_BLOCK, STOP_STRINGS, Material

_STEPS = 6
"""Tokens to generate where a part is about its prompt."""
_SAMPLED_REQUESTS, _SAMPLED_STEPS = 8, 16
_LONGEST_REPLY = 24
_RARE_TOKENS_AT_ONCE = 128
_SUFFIX = 16
_CHUNKS, _CHUNK = 10, 13
_LONGEST_WITHOUT_CONTEXT = 2000
"""A server that does not publish its context may refuse a longer prompt, or cut it."""


def standard(material: Material) -> Workload:
    own = replace(material, prompts=list(material.default_prompts))
    brief = replace(own, max_tokens=min(material.max_tokens, _STEPS))
    parts = {"adapters": _adapters(own)} if material.adapter_count > 1 else {"prompts": _prompts(material)}
    if material.adapter_count <= 1:  # Each of several adapters has a case of its own too.
        parts |= {name: build(own) for name, build in _WITH_REPLIES.items()}
        parts |= {name: build(brief) for name, build in _BRIEF.items()}
    if material.needs_images:
        parts = {}
    if material.images and material.adapter_count <= 1:
        parts["your images"] = material.images.users_requests(material.max_tokens)
        parts["images"] = list(material.images.default_requests(brief.max_tokens))
    requests: list[Request] = []
    for name, part in parts.items():
        first_batch = 1 + max((request.schedule.batch for request in requests), default=-1)
        fitting = [request for request in part if len(request.token_ids) + request.max_tokens <= material.context]
        requests += [r.but(part=name).with_schedule(batch=first_batch + r.schedule.batch) for r in fitting]
    api = api_requests(material.api) if material.adapter_count <= 1 and not material.needs_images else ()
    return Workload(requests=tuple(requests), warm_cache=True, api=api)


def _prompts(material: Material) -> list[Request]:
    return [material.request(ids) for ids in material.prompts]


def _adapters(material: Material) -> list[Request]:
    if "scheduler" not in material.abilities:
        return material.side_by_side(material.short(3))
    prompts = material.short(2 * material.adapter_count)
    return [material.request(ids).but(adapter=at % material.adapter_count) for at, ids in enumerate(prompts)]


def _chats(material: Material) -> list[Request]:
    steps = min(material.max_tokens, _LONGEST_REPLY)
    return [material.request(ids, max_tokens=steps, stop_at_eos=True) for ids in material.default_chats]


def _stop_strings(material: Material) -> list[Request]:
    steps, pairs = min(material.max_tokens, _LONGEST_REPLY), zip(material.short(3), STOP_STRINGS, strict=True)
    return [material.request(ids, max_tokens=steps, stop=stops, stop_at_eos=True) for ids, stops in pairs]


def _sampling(material: Material) -> list[Request]:
    if "token-ids" not in material.abilities:  # A sampled text often does not tell its tokens.
        return []
    shortest = sorted(material.prompts, key=len)[:2] * (_SAMPLED_REQUESTS // 2)
    return material.sampled_among_greedy(shortest, max_tokens=min(material.max_tokens, _SAMPLED_STEPS))


def _one_token(material: Material) -> list[Request]:
    """It looks like a decode step, and comes where other requests have left their state."""
    return [material.request(material.filler[1:2])]


def _vocabulary(material: Material) -> list[Request]:
    tokens = material.rare_tokens if "token-ids" in material.abilities else ()
    opening = material.filler[:2]
    size = max(1, min(_RARE_TOKENS_AT_ONCE, material.context - material.max_tokens - 2 * len(opening)))
    # A reply to a special token is often noise, so the prompt ends in plain text.
    prompts = [(*opening, *tokens[at : at + size], *material.filler[2:4]) for at in range(0, len(tokens), size)]
    return [material.request(ids) for ids in prompts]


def _late_arrivals(material: Material) -> list[Request]:
    if "concurrency" not in material.abilities:
        return []
    prompts = material.unlike([3, 24, 9])
    return [material.request(ids).with_schedule(arrives_at=2 * number) for number, ids in enumerate(prompts)]


def _shared_prefix(material: Material) -> list[Request]:
    """The prefix comes cold, then warm with another end, and then for the base model."""
    prefix = material.fill(CACHE_BLOCK + 4, spare=_SUFFIX, start=len(material.filler) // 3)
    first, second = (prefix + suffix for suffix in material.unlike([_SUFFIX, _SUFFIX // 2]))
    requests = [material.request(first), material.request(second).with_schedule(batch=1)]
    if material.adapter is not None and "base-requests" in material.abilities:
        requests.append(material.request(first).but(adapter=None).with_schedule(batch=2))
    return requests


def _beside_adapters(material: Material) -> list[Request]:
    """A server batches whatever its clients ask for."""
    has_both = material.adapter is not None and "base-requests" in material.abilities
    if "scheduler" in material.abilities or "concurrency" not in material.abilities:
        return []
    return material.side_by_side(material.short(3)) if has_both or "other-adapters" in material.abilities else []


def _chunks(material: Material) -> list[Request]:
    """Its chunks begin within cache blocks, and the last has one token."""
    if "scheduler" not in material.abilities:
        return []
    prompt = material.fill(_CHUNKS * _CHUNK + 1, start=len(material.filler) // 2)
    return [material.request(prompt).with_schedule(step_tokens=_CHUNK)]


def _long(material: Material) -> list[Request]:
    most = material.affordable_length
    if "known-context" not in material.abilities:
        most = min(most, _LONGEST_WITHOUT_CONTEXT)
    length = material.past_named_lengths(most)
    return [material.request(material.prose(length))] if length else []


Part = Callable[[Material], list[Request]]
_WITH_REPLIES: dict[str, Part] = {
    "chats": _chats,
    "stop strings": _stop_strings,
    "sampling": _sampling,
    "adapters side by side": _beside_adapters,
}
_BRIEF: dict[str, Part] = {
    "one token": _one_token,
    "vocabulary": _vocabulary,
    "late arrivals": _late_arrivals,
    "shared prefix": _shared_prefix,
    "chunks": _chunks,
    "long": _long,
}
