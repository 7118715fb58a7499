"""What a verdict speaks for: the longest sequence and the paths that were taken, and what is left beyond them."""

from collections.abc import Iterator

from llm_parity.checkpoints.layout import Layout
from llm_parity.checks.applying import run_of
from llm_parity.checks.scenario import Run, took_path
from llm_parity.checks.suspects import hidden_by_rounding
from llm_parity.engines.protocol import Traits
from llm_parity.measure.captures import Measured
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.coverage import Coverage, Plan
from llm_parity.records.finding import listing
from llm_parity.records.trace import Tap
from llm_parity.worker.parity_worker.identity import SGLANG_ON_FALLBACKS
from llm_parity.workloads.material import LEAST_PAST_A_LENGTH

_PATHS = {
    "chat": "chats",
    "stop": "stop strings",
    "sampled": "sampling",
    "prefix-cache": "the prefix cache",
    "chunked-prefill": "chunked prefill",
    "pressure": "preemption",
    "speculative": "speculative decoding",
    "compiled": "compiled mode",
    "prompt-logprobs": "the prompt's log-probabilities",
    "weight-reload": "a reload of the weights",
    "mixed-adapters": "several adapters in a batch",
    "adapter-reload": "a reload of an adapter",
}
"""By the scenario that takes each."""
_KEPT_FREE = 8
"""Tokens of its context that an engine may not let a prompt have."""
_OF_ANY_ENGINE = ("chat", "stop", "sampled")
_OF_SERVERS = ("prefix-cache", "chunked-prefill", "mixed-adapters")
_TRIED_BY_PART = {"prefix-cache": "shared prefix", "chunked-prefill": "chunks"}


def with_reach(coverage: Coverage, capture: Capture, answers: Answers, measured: Measured, has_chats: bool) -> Coverage:
    workload, traits = measured.workload, measured.traits
    run, parts = run_of(capture, answers, measured), workload.parts
    lengths = (len(workload.requests[p.request].token_ids) + p.index + 1 for p in measured.numbers.positions)
    if not (longest := max(lengths, default=0)):
        return coverage
    taken = [name for name in _PATHS if _took(name, run, capture.case.scenario, parts)]
    possible = [
        name
        for name in _PATHS
        if (traits.scheduler or name in _OF_ANY_ENGINE or (traits.is_server and name in _OF_SERVERS))
        and (has_chats or name != "chat")
        and (workload.adapters or "adapter" not in name)
    ]
    left = [_path_not_taken(name, capture.case.scenario, run, traits) for name in possible if name not in taken]
    not_covered = (*_lengths(measured, answers, longest), *left, *_of_the_engine(answers.plan, measured))
    if capture.case.dtype != "float32" and (hidden := hidden_by_rounding(measured.numbers.suspects)):
        keys = listing(f"`{key}`" for key in hidden)
        not_covered += (f"A misreading of {keys}, which rounding in this dtype would hide. Check in float32 too.",)
    if capture.engine.build == SGLANG_ON_FALLBACKS:
        not_covered += ("The engine's compiled kernels: it ran on its PyTorch fallbacks. Run this on a GPU.",)
    if not answers.api and (unsent := [name for prompt in capture.case.prompts for name in prompt.parameters or ()]):
        way_out = "Use --scenario standard" if traits.is_server else "Check a server, with --launch or its URL"
        not_covered += (f"The parameters of your requests ({listing(dict.fromkeys(unsent), 12)}). {way_out}.",)
    paths = (*_of_batches(run), *(_PATHS[name] for name in taken), *(["images"] if measured.images else []))
    return coverage.but(longest_sequence=longest, paths=paths, not_covered=not_covered)


def _took(name: str, run: Run, scenario: str, parts: list[str]) -> bool:
    if name == "chat":
        return scenario == "chat" or "chats" in parts
    if name == "stop":
        return any(
            r.task.stop and c.finish == "stop" for r, c in zip(run.workload.requests, run.completions, strict=True)
        )
    if name == "pressure":
        return any(completion.preemptions for completion in run.completions)
    if name == "prefix-cache":
        return any(completion.cached_tokens for completion in run.completions)
    if name == "adapter-reload":
        return run.workload.one_adapter_name
    return took_path(name, run)


def _of_batches(run: Run) -> Iterator[str]:
    if any(len(step) > 1 for step in run.steps) or any(completion.in_flight > 1 for completion in run.completions):
        yield "batches"
        if any(request.schedule.arrives_at for request in run.workload.requests):
            yield "late arrivals"


def _path_not_taken(name: str, scenario: str, run: Run, traits: Traits) -> str:
    what, was_tried = _PATHS[name][0].upper() + _PATHS[name][1:], _TRIED_BY_PART.get(name) in run.workload.parts
    if traits.is_server and name == "chunked-prefill":
        return f"{what}, which the server was not seen to use. Give a prompt longer than its steps with --prompts."
    if traits.is_server and name == "prefix-cache" and (was_tried or scenario == name):
        return f"{what}: a prefix was sent again, and the server did not show that it came from the cache."
    if was_tried:
        return f"{what}, which this engine did not use. If you serve with it, switch it on with --engine-arg."
    return f"{what}. Use --scenario {name}{' on a GPU' if name in traits.needs_gpu else ''}."


def _lengths(measured: Measured, answers: Answers, longest: int) -> Iterator[str]:
    context = min(measured.context, answers.plan.context or measured.context)
    for key, length in measured.named_lengths.items():
        if longest < length + LEAST_PAST_A_LENGTH < context:
            yield f"Sequences longer than {key}, which is {length:,} tokens. Use --scenario long."
    if 2 * longest < context:
        probed = any(block.kind == "rotary" for block in measured.numbers.blocks)
        how = ", where RoPE alone was probed" if probed else ""
        yield f"The far end of the context of {context:,} tokens{how}. Give a prompt of that length with --prompts."
    if context + _KEPT_FREE < measured.context and not measured.engine_config.context:
        yield (
            f"The model's own context of {measured.context:,} tokens: the engine ran with {context:,}. "
            "Give it the context that you serve with (--engine-arg max_model_len=N; for SGLang, context_length=N)."
        )


def _of_the_engine(plan: Plan, measured: Measured) -> Iterator[str]:
    if not measured.traits.is_server:
        yield "The HTTP server around the engine. Give its command with --launch, or its URL with --engine."
        yield "Sampling penalties and logit_bias, which are checked on a server only."
    elif not plan.has_layers and not plan.weights:
        way_out = (
            " Give its command with --launch, where it is vLLM, SGLang or llama.cpp; "
            "for a container, run `parity record` inside it (docs/servers.md)."
        )
        was_launched = bool(measured.traits.inside_checks)
        yield f"Layers and weights, which a server's API does not show.{'' if was_launched else way_out}"
    if plan.from_cache and measured.layout:
        yield from _unread(plan, measured.layout)
    if measured.layout and measured.layout.towers:
        if not measured.images:
            yield "Images. Use --scenario images, on vLLM or its server. It needs the model's processor."
        yield "Audio and video. No option covers them."


def _unread(plan: Plan, layout: Layout) -> Iterator[str]:
    """Say what the KV cache does not show of a compiled engine."""
    yield "Faults below a layer's rounding, such as a soft cap that is ignored. Check the engine in eager mode too."
    read = {layout.layer_of(tap.module) for tap in plan.taps}
    if unread := [layout.layer(layer) for layer in range(layout.depth) if layer not in read]:
        yield f"The state of {listing(unread, 2)}, which is not read. Each is judged with the layers around it."
    if Tap(layout.final_norm or "") not in plan.taps:
        yield "The last layer, which shows only in the logits. Check the engine in eager mode too."
    if layout.mixtures:
        yield "The choice of experts where scores all but tie. Check the engine in eager mode too."
