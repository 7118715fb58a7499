"""What a verdict speaks for: the longest sequence and the paths that were taken, and what is left beyond them."""

from collections.abc import Iterator

from llm_parity.checks.applying import run_of
from llm_parity.checks.scenario import Run, took_path
from llm_parity.measure.captures import Measured
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.coverage import Coverage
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
_WITHOUT_SCHEDULER = ("chat", "stop", "sampled")
_TRIED_BY_PART = {"prefix-cache": "shared prefix", "chunked-prefill": "chunks"}


def with_reach(coverage: Coverage, capture: Capture, answers: Answers, measured: Measured, has_chats: bool) -> Coverage:
    workload = measured.workload
    run, parts = run_of(capture, answers, measured), workload.parts
    lengths = (len(workload.requests[p.request].token_ids) + p.index + 1 for p in measured.numbers.positions)
    if not (longest := max(lengths, default=0)):
        return coverage
    taken = [name for name in _PATHS if _took(name, run, capture.case.scenario, parts)]
    possible = [
        name
        for name in (_PATHS if capture.has_scheduler else _WITHOUT_SCHEDULER)
        if (has_chats or name != "chat") and (workload.adapters or "adapter" not in name)
    ]
    left = [_path_not_taken(name, parts) for name in possible if name not in taken]
    not_covered = (*_lengths(measured, answers, longest), *left, *_of_the_engine(capture, answers, measured))
    paths = (*_of_batches(run), *(_PATHS[name] for name in taken))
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
    if name == "adapter-reload":
        return run.workload.one_adapter_name
    return took_path(name, run)


def _of_batches(run: Run) -> Iterator[str]:
    if any(len(step) > 1 for step in run.steps) or any(completion.in_flight > 1 for completion in run.completions):
        yield "batches"
        if any(request.schedule.arrives_at for request in run.workload.requests):
            yield "late arrivals"


def _path_not_taken(name: str, parts: list[str]) -> str:
    what = _PATHS[name][0].upper() + _PATHS[name][1:]
    if _TRIED_BY_PART.get(name) in parts:
        return f"{what}, which this engine did not use. If you serve with it, switch it on with --engine-arg."
    return f"{what}. Use --scenario {name}."


def _lengths(measured: Measured, answers: Answers, longest: int) -> Iterator[str]:
    context = min(measured.context, answers.plan.context or measured.context)
    for key, length in measured.named_lengths.items():
        if longest < length + LEAST_PAST_A_LENGTH < context:
            yield f"Sequences longer than {key}, which is {length:,} tokens. Use --scenario long."
    if 2 * longest < context:
        probed = any(block.kind == "rotary" for block in measured.numbers.blocks)
        how = ", where RoPE alone was probed" if probed else ""
        yield f"The far end of the context of {context:,} tokens{how}. Give a prompt of that length with --prompts."
    if context < measured.context and not measured.engine_config.context:
        yield (
            f"The model's own context of {measured.context:,} tokens: the engine ran with {context:,}. "
            "Give it the context that you serve with (vLLM: --engine-arg max_model_len=N)."
        )


def _of_the_engine(capture: Capture, answers: Answers, measured: Measured) -> Iterator[str]:
    if capture.engine.code_hash:
        yield "The HTTP server around the engine. Give its URL with --engine, or its command with --launch."
    else:
        yield "Layers, weights and the scheduler's paths, which a server does not show. Use --engine vllm."
    if measured.layout and measured.layout.towers:
        yield "Images and audio. No option covers them yet."
