"""issue.md, for a maintainer who has never heard of this project: the smallest case only, in the engine's own terms."""

import json
from typing import Any

from llm_parity.records.bisection import Bisection
from llm_parity.records.finding import listing
from llm_parity.records.report import CaseResult
from llm_parity.records.workload import Request
from llm_parity.report.bisect_summary import images_of, pooling_lines, when_it_shows
from llm_parity.report.diagnosis import engine_line, sentence
from llm_parity.report.plain_text import code_block, markdown

_TITLES = {"load-failed": "fails to load", "crashed": "crashes", "unsupported": "is refused"}
_NEEDS = {
    "batching": "several requests in one batch",
    "prefix-cache": "a prefix cache that is kept between calls",
    "sampling": "a temperature above zero",
    "stopping": "stop strings or stop tokens",
    "prompt-logprobs": "prompt_logprobs",
    "adapter-reload": "a LoRA adapter that takes another's name",
    "overwritten adapter": "a LoRA adapter that is overwritten at its path, with load_inplace=True",
    "compiled": "enforce_eager=False",
    "chunked-prefill": "chunked prefill",
    "second adapter": "two LoRA adapters",
    "adapter": "a LoRA adapter",
    "other adapters": "a request for another LoRA adapter in the same batch",
    "aborts": "an aborted request",
    "arrivals": "a request that arrives while others decode",
    "cache pressure": "a KV cache that runs full",
    "speculative": "speculative decoding",
    "weight-reload": "reload_weights",
}
_KINDS_OF_NEED = {"engine-arg ": "the argument ", "engine-env ": "the variable ", "format=": "weights in "}
_MEASURED = {
    "layers": "{where} gives another output than transformers' module does for the same input.",
    "images": "{where} gives another output than transformers' module does for the same input.",
    "weights": "The engine does not compute with the checkpoint's {where}.",
    "layer-logits": "The hidden state after {where} differs from transformers'.",
    "logits": "The logits differ from transformers' by more than rounding explains.",
    "tokens": "The generated tokens differ from transformers' by more than rounding explains.",
}
_FIGURES = {"block_score": "the worst module's output", "logprob_score": "the log-probabilities"}
_CONFIRMED = {
    True: "It was run in a clean environment, and it showed the fault.",
    False: "It does not show this fault.",
    None: "It was not run.",
}
_MOST_REQUESTS = 8


def _need(name: str) -> str:
    for prefix, words in _KINDS_OF_NEED.items():
        if name.startswith(prefix):
            return words + name.removeprefix(prefix)
    return _NEEDS.get(name, name)


def _request(number: int, request: Request, batches: list[int]) -> str:
    parts = [f"prompt length {len(request.token_ids)}", f"max_tokens={request.max_tokens}"]
    parts.append(f"temperature={request.sampling.temperature:g}")
    if request.chat:
        parts.append(f"with {images_of(request.chat)}")
    if request.adapter is not None:
        parts.append(f"LoRA adapter {request.adapter + 1}")
    if request.schedule.arrives_at:
        parts.append(f"added after step {request.schedule.arrives_at}")
    if request.schedule.aborted:
        parts.append("aborted once it has those tokens")
    if len(batches) > 1:
        parts.append(f"in call {batches.index(request.schedule.batch) + 1} to generate")
    return f"Request {number}: {', '.join(parts)}."


def _fault(result: CaseResult) -> list[str]:
    """Say what was measured. A named cause, and an engine's own error, are quoted."""
    cause = result.cause
    if cause is None:
        return []
    if cause.is_cause or cause.check not in _MEASURED:
        return [sentence(cause)]
    scores = {what: result.metrics[name] for name, what in _FIGURES.items() if name in result.metrics}
    return [
        _MEASURED[cause.check].format(where=cause.where or "a module"),
        *(
            f"The error of {what} is {score:,.1f} times transformers' own rounding error in {result.dtype}."
            for what, score in scores.items()
        ),
    ]


def _what_happens(bisection: Bisection, smallest: CaseResult) -> list[str]:
    """Describe the fault. Findings are used only where they are of the very case that the script runs."""
    is_same = smallest.workload == bisection.case.workload and smallest.dtype == bisection.case.dtype
    lines = _fault(smallest) if is_same else ["The engine does not give what transformers does for the case below."]
    if bisection.layers and bisection.layers[0].proved:
        modules = listing(blame.engine_module or blame.module for blame in bisection.layers)
        lines.append(f"With transformers' output put in place of that of {modules}, the logits are right again.")
    return lines + when_it_shows(bisection)


def issue_text(bisection: Bisection, smallest: CaseResult, arguments: dict[str, Any], script: str) -> str:
    module = next((blame.engine_module or blame.module for blame in bisection.layers), smallest.first_fault)
    needs = list(map(_need, bisection.needs))
    title = f"{smallest.model} {_TITLES.get(smallest.verdict, 'differs from transformers')}"
    if smallest.cause and smallest.cause.check == "api":
        title = f"The API is wrong for {smallest.cause.where or 'a request'}"
    title += (f" in {module}" if module else "") + (f", with {' and '.join(needs[:2])}" if needs else "")
    batches = sorted({request.schedule.batch for request in bisection.requests})
    case = [f"Model: {bisection.case.model}, in {bisection.case.dtype}."]
    case += [f"Arguments: {', '.join(f'{name}={value!r}' for name, value in arguments.items())}."] if arguments else []
    case += [f"Command: {bisection.case.launch}"] if bisection.case.launch else []
    if bisection.case.workload and bisection.case.workload.api:
        case += [f"Request: {json.dumps(request.body)}" for request in bisection.case.workload.api[:_MOST_REQUESTS]]
    elif bisection.case.workload and bisection.case.workload.pooling:
        case += pooling_lines(bisection.case.workload)
    else:
        case += [_request(at, request, batches) for at, request in enumerate(bisection.requests[:_MOST_REQUESTS])]
    case += [f"The fault needs {need}." for need in needs]
    engine, hardware = smallest.engine, smallest.hardware
    facts = [
        f"Engine: {engine_line(smallest)}",
        f"Plugins: {', '.join(engine.plugins) or 'none'}",
        f"Libraries: {', '.join(f'{name} {version}' for name, version in engine.libraries.items())}",
        f"Hardware: {', '.join(hardware.gpus) or hardware.cpu}, {hardware.system}",
    ]

    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {markdown(line)}" for line in lines)

    sections = [
        f"# [Bug]: {markdown(title)}",
        "## What happens",
        *map(markdown, _what_happens(bisection, smallest)),
        "## The smallest case",
        bullets(case),
        "## To reproduce",
        f"The script exits 1 while the fault is there, and 0 once it is fixed. {_CONFIRMED[bisection.repro_confirmed]}",
        f"<details><summary>repro.py</summary>\n\n{code_block(script, 'python')}\n\n</details>",
        "## Environment",
        bullets(facts),
    ]
    return "\n\n".join(sections) + "\n"
