"""The logits behind a reply's tokens: the engine's own where it reports them, and the reference's for the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch

from llm_parity.measure.sampler.likelihood import Draw
from llm_parity.measure.scoring import TOP
from llm_parity.records.api import ApiRequest, Choice, Replies, Reply, TokenLogprobs, chat_in
from llm_parity.reference.models.batch import MOST_ROWS, Batch, Sequence
from llm_parity.reference.models.reference import Reference
from llm_parity.reference.tokenizer import ReferenceTokenizer

MOST_TOKENS = 64
"""Of each reply, that are judged."""
_SLACK = 6.0
"""In noise floors. Between two tokens, that is the margin of the check `tokens`."""
_EXACT = 0.01
_USUAL_ERROR, _MOST_ERROR = 4.0, 15.0
"""In noise floors. Past the first, the reported values are not raw ones. Past the second, one step's are off."""


@dataclass(frozen=True)
class Generation:
    prompt: list[int]
    tokens: list[int]
    reported: list[TokenLogprobs]


def generations_of(request: ApiRequest, answer: Replies, tokenizer: ReferenceTokenizer, size: int) -> list[Generation]:
    found = []
    for reply in answer.replies:
        prompt = _prompt_of(request, reply, tokenizer) if reply.choices else []
        for choice in reply.choices if prompt else ():
            tokens = tokens_of(choice, prompt, tokenizer)[:MOST_TOKENS]
            if tokens and max(*prompt, *tokens) < size:
                found.append(Generation(prompt, tokens, choice.logprobs))
    return found


def _prompt_of(request: ApiRequest, reply: Reply, tokenizer: ReferenceTokenizer) -> list[int]:
    if reply.prompt_ids:
        return reply.prompt_ids
    prompt = tokenizer.encode_chat(**chat_in(request.body)) if request.is_chat else request.body["prompt"]
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
    return ids if reply.prompt_tokens == len(ids) else []


def tokens_of(choice: Choice, prompt: list[int], tokenizer: ReferenceTokenizer) -> list[int]:
    """Return the reply's first tokens, as far as they are certain. Servers leave out or garble parts of characters."""
    if choice.token_ids is not None:
        return choice.token_ids
    tokens: list[int] = []
    for step in choice.logprobs[:MOST_TOKENS]:
        readings = tokenizer.tokens_reading(step.text) if step.token is None else [step.token]
        if len(readings) != 1 or readings[0] >= tokenizer.size:
            break
        text = tokenizer.decode_after(prompt, [*tokens, *readings], True)
        if "\ufffd" in text or not choice.message.content.lstrip().startswith(text.lstrip()):
            break
        tokens += readings
    return tokens


def draws_of(
    groups: dict[int, list[Generation]], reference: Reference, adapter: int | None, unit: float
) -> Iterator[tuple[int, list[Draw]]]:
    """Yield each group's draws in turn, since they take much memory."""
    for numbers in _in_batches(groups):
        sequences = [
            Sequence(number, [*one.prompt, *one.tokens[:-1]], len(one.prompt))
            for number in numbers
            for one in groups[number]
        ]
        batch = Batch(sequences)
        logits, ends = reference.variant(adapter).run(batch), iter(batch.starts[1:])
        for number in numbers:
            draws: list[Draw] = []
            for generation, end in zip(groups[number], ends, strict=False):
                fp32, same_dtype = (rows.float().cpu() for rows in logits(np.arange(end - len(generation.tokens), end)))
                draws += draws_in(generation, fp32, same_dtype, unit)
            yield number, draws


def _in_batches(groups: dict[int, list[Generation]]) -> Iterator[list[int]]:
    numbers: list[int] = []
    rows = 0
    for number, generations in groups.items():
        numbers.append(number)
        rows += sum(len(one.prompt) + len(one.tokens) for one in generations)
        if rows >= MOST_ROWS // 2:
            yield numbers
            numbers, rows = [], 0
    if numbers:
        yield numbers


def draws_in(generation: Generation, fp32: torch.Tensor, same_dtype: torch.Tensor, unit: float) -> Iterator[Draw]:
    totals = fp32.logsumexp(1)
    shifts = (same_dtype.logsumexp(1) - totals).nan_to_num(0, 0, 0)
    top = fp32.topk(min(TOP, fp32.shape[1])).indices
    errors = ((same_dtype - fp32).gather(1, top) - shifts[:, None]).square().mean(1).sqrt().nan_to_num(0, 0, 0)
    floors = errors.clamp_min(max(float(errors.median()), unit)).tolist()
    own = [_own_logits(generation, at, float(totals[at]), fp32.shape[1]) for at in range(len(fp32))]
    scores = [
        float((torch.tensor(list(values.values())) - fp32[at, list(values)]).square().mean().sqrt()) / floors[at]
        for at, values in enumerate(own)
        if values
    ]
    is_raw, own_scores = bool(scores) and median(scores) <= _USUAL_ERROR, iter(scores)
    for at, token in enumerate(generation.tokens):
        logits, slack = fp32[at].clone(), torch.full_like(fp32[at], _SLACK * floors[at])
        if is_raw and own[at]:
            if not next(own_scores) <= _MOST_ERROR:  # As where the two sides chose other experts.
                continue
            logits[list(own[at])], slack[list(own[at])] = torch.tensor(list(own[at].values())), _EXACT
        shift = _SLACK * max(float(shifts.square().mean().sqrt()), abs(float(shifts[at])), floors[at])
        if logits.amax().isfinite():
            yield Draw(token, generation.prompt, generation.tokens[:at], logits, slack, shift)


def _own_logits(generation: Generation, at: int, total: float, size: int) -> dict[int, float]:
    step = generation.reported[at] if at < len(generation.reported) else None
    if step is None or step.token != generation.tokens[at]:
        return {}
    return {token: value + total for token, value in step.top.items() if token < size}
