"""Compares what was generated with transformers. Each function prints its figures, and returns how many are faults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Request = dict[str, Any]


@dataclass
class Reference:
    """transformers' model for a request, in higher precision and in the engine's dtype."""

    exact: Callable[[Request], Any]
    rounded: Callable[[Request], Any]
    unit: float
    """The relative size of one rounding."""
    spread: int = 1


def logprobs_of(model: Any, request: Request, output: Any) -> torch.Tensor:
    """Run the prompt and the engine's tokens, and return a row for each of those tokens."""
    tokens = torch.tensor([[*request["prompt"], *output.token_ids[:-1]]], device=model.device)
    with torch.no_grad():
        return model(tokens, use_cache=False).logits[0, len(request["prompt"]) - 1 :].double().log_softmax(-1).cpu()


def is_fault(what: str, ratio: Any, limit: float) -> bool:
    is_within = bool(ratio <= limit)
    print(f"{what}: {ratio:.1f} times transformers' rounding error (limit {limit})", "" if is_within else "<-- FAULT")
    return not is_within


def logprob_faults(request: Request, output: Any, reference: Reference, limit: float, worst_limit: float) -> int:
    if not output.logprobs:
        if request["sampling"]["temperature"] or not output.token_ids:  # Some engines give none when they sample.
            return 0
        print("The reply has no log-probabilities, though they were asked for <-- FAULT")
        return 1
    exact = logprobs_of(reference.exact(request), request, output)
    rounded = logprobs_of(reference.rounded(request), request, output)
    ratios = torch.empty(len(output.logprobs))
    for step, top in enumerate(output.logprobs):
        served, right = torch.tensor([item.logprob for item in top.values()]), exact[step, list(top)]
        noise = reference.spread * (rounded[step, list(top)] - right).norm() + reference.unit
        ratios[step] = (served - right).norm() / noise
    return is_fault("log-probabilities", ratios.mean(), limit) + is_fault("the worst", ratios.max(), worst_limit)


def choice_faults(request: Request, output: Any, reference: Reference) -> int:
    """Count the tokens that the sampling parameters rule out."""
    sampling, ruled_out = request["sampling"], []
    if sampling["temperature"]:
        for token, row in zip(output.token_ids, logprobs_of(reference.exact(request), request, output), strict=True):
            much_likelier = row > row[token] + 1
            mass = (row / sampling["temperature"]).softmax(0)[much_likelier].sum()
            if mass > sampling["top_p"] or much_likelier.sum() >= sampling.get("top_k", len(row)):
                ruled_out.append(token)
    elif output.logprobs:
        for token, top in zip(output.token_ids, output.logprobs, strict=True):
            if top[token].logprob < max(item.logprob for item in top.values()) - 1e-3:
                ruled_out.append(token)
    for token in ruled_out:
        print(f"The engine chose token {token}, which {sampling} rules out <-- FAULT")
    return len(ruled_out)
