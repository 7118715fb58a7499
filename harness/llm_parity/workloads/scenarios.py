"""The scenarios: each builds a workload that takes one path through the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

from llm_parity.errors import InputError
from llm_parity.records.api import Feature
from llm_parity.records.workload import Request, Workload
from llm_parity.workloads.api.features import api_requests
from llm_parity.workloads.material import CACHE_BLOCK, STOP_STRINGS, Material
from llm_parity.workloads.standard import standard

_LONG = 1536
_SHARED_PREFIX = 272  # Just over two of the largest cache blocks, which hold 128 tokens.
_CHUNK = 64
_TURNS = 3
_DRAWS = 512  # Enough to tell temperature 0.8 from 1.


def _of(requests: list[Request], **settings: Any) -> Workload:
    return Workload(requests=tuple(requests), **settings)


def plain(material: Material) -> Workload:
    own_images = material.images.users_requests(material.max_tokens) if material.images else []
    return _of([*(material.request(ids) for ids in material.prompts), *own_images])


def images(material: Material) -> Workload:
    if material.images is None:
        raise InputError("The engine takes no images, as it was started. Lift its limit on them, or check text alone.")
    requests = material.images.users_requests(material.max_tokens)
    requests = requests or list(material.images.default_requests(material.max_tokens))
    if not (fitting := [r for r in requests if len(r.token_ids) + r.max_tokens <= material.context]):
        raise InputError(f"No prompt with an image fits the context of {material.context:,} tokens. Make that longer.")
    return _of(fitting, warm_cache=True)


def long(material: Material) -> Workload:
    usual = min(_LONG, material.context - material.max_tokens)
    return _of([material.request(material.prose(max(usual, material.past_named_lengths(material.context) or 1)))])


def chat(material: Material) -> Workload:
    return _of([material.request(ids, stop_at_eos=True) for ids in material.chats])


def stop(material: Material) -> Workload:
    pairs = zip(material.short(6), cycle(STOP_STRINGS))
    requests = [material.request(ids, stop=stops, stop_at_eos=True) for ids, stops in pairs]
    return _of(requests + [material.request(ids, stop_at_eos=True) for ids in material.chats[:1]])


def batch(material: Material) -> Workload:
    prompts = material.prompts if len(material.prompts) > 1 else [*material.prompts, material.fill(24)]
    steps = min(material.max_tokens, 8)
    alone = [
        material.request(ids, max_tokens=steps).with_schedule(batch=number) for number, ids in enumerate(prompts[:8], 1)
    ]
    return _of([material.request(ids) for ids in prompts] + alone)


def prefix_cache(material: Material) -> Workload:
    prefix = material.fill(_SHARED_PREFIX, spare=16)
    first, second = (prefix + ids[-16:] for ids in material.short(2))
    requests = [
        material.request(first),
        material.request(first).with_schedule(batch=1),
        material.request(second).with_schedule(batch=1),
    ]
    if material.adapter is not None and material.abilities & {"scheduler", "base-requests"}:
        requests.append(material.request(first).but(adapter=None).with_schedule(batch=2))
    return _of(requests, warm_cache=True)


def chunked_prefill(material: Material) -> Workload:
    prompts = material.prompts
    if max(map(len, prompts)) <= _CHUNK:
        prompts = [*prompts, material.fill(3 * _CHUNK + 1)]
    return _of([material.request(ids) for ids in prompts], chunk_tokens=_CHUNK)


def mixed_adapters(material: Material) -> Workload:
    if "scheduler" not in material.abilities:
        return _of(material.side_by_side(material.short(3)))
    orders = enumerate([(None, 0, 1), (1, None, 0)])
    pairs = [(number, pair) for number, order in orders for pair in zip(material.short(3), order, strict=True)]
    return _of(
        [material.request(ids).but(adapter=adapter).with_schedule(batch=number) for number, (ids, adapter) in pairs]
    )


def _draws_needed(material: Material) -> int:
    """Return how many sampled requests the check needs."""
    return min(64, -(-_DRAWS // material.max_tokens))


def sampled(material: Material) -> Workload:
    return _of(material.sampled_among_greedy(material.short(_draws_needed(material))))


def compiled(material: Material) -> Workload:
    return plain(material).but(compiled=True)


def prompt_logprobs(material: Material) -> Workload:
    return _of([material.request(ids, prompt_logprobs=True) for ids in material.short(2)])


def adapter_reload(material: Material) -> Workload:
    prompt, other = material.unlike([_SHARED_PREFIX] * 2)
    requests = [material.request(prompt).but(adapter=number).with_schedule(batch=number) for number in (0, 1)]
    requests += [
        material.request(other).but(adapter=number).with_schedule(batch=2 + number, in_place=True) for number in (0, 1)
    ]
    return _of(requests, warm_cache=True, one_adapter_name=True)


def speculative(material: Material) -> Workload:
    """Build prompts for speculative decoding.

    A phrase said again and again has its drafts accepted. In prose, a word comes back with another after it.
    """
    phrase, prose = material.filler[:7], material.fill(96)
    refrain = (phrase * 5)[: len(prose)]
    greedy = [material.request(ids) for ids in (refrain, prose, *material.short(2))]
    sampling = islice(cycle([refrain[: 2 * len(phrase) + 2], *material.short(3)]), _draws_needed(material))
    mixed = [request.with_schedule(batch=1) for request in (greedy[0], *material.sampled(sampling))]
    return _of(greedy + mixed, speculative=True)


def pressure(material: Material) -> Workload:
    """Build requests for a small cache.

    The first three fill the cache, and soon each needs another block. The others arrive meanwhile.
    """
    steps = material.max_tokens
    gap = min(3, (steps - 1) // 2)
    lengths = [CACHE_BLOCK - gap, 2 * CACHE_BLOCK - gap - 1, CACHE_BLOCK - gap - 2, 5, 40, CACHE_BLOCK - gap, 17, 1]
    arrivals = [0, 0, 0, 1, 2, steps // 2 + 2, steps, steps + 3]
    requests = [
        material.request(ids).with_schedule(arrives_at=at)
        for ids, at in zip(material.unlike(lengths), arrivals, strict=True)
    ]
    for index in (4, 6):
        requests[index] = requests[index].with_schedule(aborted=True).with_task(max_tokens=max(1, steps // 2))
    return _of(requests, cache_tokens=4 * CACHE_BLOCK)


def multi_turn(material: Material) -> Workload:
    """Build a conversation. The later turns only hold room. They get their prompts once the engine has replied."""
    lengths = [CACHE_BLOCK + turn * (material.max_tokens + 48) for turn in range(_TURNS)]
    turns = [
        material.request(material.fill(length)).with_schedule(batch=turn, turn=turn)
        for turn, length in enumerate(lengths)
    ]
    return _of(turns, warm_cache=True)


def weight_reload(material: Material) -> Workload:
    """Build requests for before and after a reload.

    The long prompt comes first and alone, so whatever the cache has of it is from before the reload.
    """
    later = [material.request(ids).with_schedule(batch=1) for ids in material.short(3)]
    return _of([material.request(material.fill(_SHARED_PREFIX)), *later], warm_cache=True, reloaded=True)


def of_the_api(feature: Feature, material: Material) -> Workload:
    """Two plain requests show whether the logits are right, without which no sampler can be judged."""
    plain_requests = [material.request(ids, max_tokens=min(material.max_tokens, 8)) for ids in material.short(2)]
    return _of(plain_requests, api=api_requests(material.api, feature))


@dataclass(frozen=True)
class Scenario:
    build: Callable[[Material], Workload]
    adapters: int = 0
    """How many it needs. Seeded ones make up for those that the user does not give, except on a server."""
    needs_chat: bool = False
    needs_control: bool = False
    """It sets or watches the engine's scheduler, which a server's API does not allow."""
    needs_concurrency: bool = False
    needs_server: bool = False
    needs_images: bool = False


SCENARIOS = {
    "standard": Scenario(standard),
    "plain": Scenario(plain),
    "long": Scenario(long),
    "chat": Scenario(chat, needs_chat=True),
    "stop": Scenario(stop),
    "batch": Scenario(batch, needs_concurrency=True),
    "prefix-cache": Scenario(prefix_cache, needs_concurrency=True),
    "chunked-prefill": Scenario(chunked_prefill, needs_control=True),
    "mixed-adapters": Scenario(mixed_adapters, adapters=2, needs_concurrency=True),
    "sampled": Scenario(sampled),
    "compiled": Scenario(compiled, needs_control=True),
    "prompt-logprobs": Scenario(prompt_logprobs, needs_control=True),
    "adapter-reload": Scenario(adapter_reload, adapters=2, needs_control=True),
    "speculative": Scenario(speculative, needs_control=True),
    "pressure": Scenario(pressure, needs_concurrency=True),
    "multi-turn": Scenario(multi_turn),
    "weight-reload": Scenario(weight_reload, needs_control=True),
    "images": Scenario(images, needs_images=True),
    "tools": Scenario(partial(of_the_api, "tools"), needs_chat=True, needs_server=True),
    "streaming": Scenario(partial(of_the_api, "streaming"), needs_server=True),
    "structured": Scenario(partial(of_the_api, "structured"), needs_server=True),
    "sampling": Scenario(partial(of_the_api, "sampling"), needs_server=True),
}
