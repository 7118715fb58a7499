"""The data and the statements of repro.py for prompts with images, and for models that do not generate."""

from typing import Any

from llm_parity.engines.repro.protocol import NumericFault, ReproCase
from llm_parity.engines.repro.statements import ROUNDING_UNITS

_POOLING_LIMIT = 6
Script = tuple[list[str], list[str]]


def _start(repro: ReproCase, arguments: dict[str, Any]) -> Script:
    model = repro.sources.model
    options = {"revision": model.revision} | ({"trust_remote_code": True} if repro.case.trust_remote_code else {})
    data = [f"MODEL, OPTIONS = {model.source!r}, {options!r}", f"ARGUMENTS = {arguments!r}"]
    return data, ["llm = LLM(MODEL, **OPTIONS | ARGUMENTS)", f"dtypes = torch.float32, torch.{repro.deployment.dtype}"]


def for_pooling(repro: ReproCase, arguments: dict[str, Any]) -> Script:
    (data, main), workload = _start(repro, arguments), repro.workload
    inputs = [request.text if request.query is None else (request.query, request.text) for request in workload.pooling]
    batches = [[inputs[at] for at in batch] for batch in workload.batches()]
    unit = ROUNDING_UNITS[repro.deployment.dtype]
    return [*data, f"TASK, BATCHES = {repro.sources.original.task!r}, {batches!r}"], [
        *main,
        "served = torch.cat([pooled(llm, TASK, batch) for batch in BATCHES])",
        "exact, rounded = (expected(MODEL, TASK, sum(BATCHES, []), dtype, **OPTIONS) for dtype in dtypes)",
        f"faults = pooling_faults(served, exact, rounded, {unit}, {_POOLING_LIMIT})",
        "sys.exit(bool(faults))",
    ]


def for_images(repro: ReproCase, arguments: dict[str, Any]) -> Script:
    data, main = _start(repro, arguments)
    requests = [
        {"messages": [*chat.messages], "text": chat.text, "max_tokens": request.max_tokens}
        | ({"images": [*chat.images]} if chat.text else {})
        for request in repro.workload.requests
        if (chat := request.chat)
    ]
    data.append(f"REQUESTS = {requests!r}")
    if not isinstance(repro.fault, NumericFault):
        return data, [*main, "print([answer(llm, request) for request in REQUESTS])"]
    limits = f"{ROUNDING_UNITS[repro.deployment.dtype]}, {max(repro.fault.logprob_limits)!r}"
    return data, [
        *main,
        "processor = AutoProcessor.from_pretrained(MODEL, **OPTIONS)",
        "load = AutoModelForImageTextToText.from_pretrained",
        "models = [load(MODEL, dtype=dtype, use_kernels=False, **OPTIONS) for dtype in dtypes]",
        f"sys.exit(any([image_faults(llm, request, processor, models, {limits}) for request in REQUESTS]))",
    ]
