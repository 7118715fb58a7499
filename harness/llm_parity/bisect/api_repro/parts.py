"""What the script may use. Each function that ends in `_faults` yields a sentence for each fault that it sees."""

import os
import sys  # noqa: F401
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from transformers import AutoTokenizer

from llm_parity.checks.api.constraints import constraint_of, misfit
from llm_parity.checks.api.messages import calls_difference, ending_difference, stream_difference, text_difference
from llm_parity.checks.api.parameters import ignored_by
from llm_parity.engines.repro.parts.environment import start_with  # noqa: F401
from llm_parity.engines.repro.parts.loading import load
from llm_parity.engines.repro.parts.serving import Server, serve  # noqa: F401
from llm_parity.engines.servers.replies import chunks_of, reply_in
from llm_parity.measure.sampler.draws import Generation, draws_in
from llm_parity.measure.sampler.likelihood import Draw, Sampler, fit
from llm_parity.records.api import Call, Message, Reply, chat_in, next_chat  # noqa: F401
from llm_parity.reference.assistant_turns import written_turn
from llm_parity.reference.chats import render_chat

_FORCING = """
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

class Force(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        def force(output, logits):
            if len(output) < len(tokens):
                logits[int(tokens[len(output)])] += 1e4  # What a grammar rules out stays at minus infinity.
            return logits

        tokens = (params.extra_args or {}).get("forced")
        return force if tokens else None
"""


def forcing_flags() -> list[str]:
    """Return the flags with which vLLM decodes the tokens that a request names, so that any weights will do."""
    folder = mkdtemp()
    Path(folder, "forced_tokens.py").write_text(_FORCING)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    return ["--logits-processors", "forced_tokens:Force"]


def ask(server: Server, body: dict[str, Any]) -> Reply:
    response = server.send("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    if response.status_code == 500:
        return Reply(error=response.text)
    return reply_in(chunks_of(response.raise_for_status().content, bool(body.get("stream"))))


def error_faults(replies: list[Reply]) -> Iterator[str]:
    yield from (f"The server failed: {reply.error!r}" for reply in replies if reply.error)


def message_faults(replies: list[Reply], wanted: Message, with_text: bool) -> Iterator[str]:
    for choice in (reply.choices[0] for reply in replies):
        difference = calls_difference(wanted, choice.message) or ending_difference(wanted, choice)
        if difference := difference or (text_difference(wanted, choice.message) if with_text else None):
            yield f"The model wrote {wanted}, and the API returned {difference}."


def own_message_faults(replies: list[Reply], body: dict[str, Any], tokenizer_source: str) -> Iterator[str]:
    """The template must write the message that came back just as the model did."""
    tokenizer, choice = AutoTokenizer.from_pretrained(tokenizer_source), replies[0].choices[0]
    written = tokenizer.decode(choice.token_ids[:-1]) if choice.token_ids else choice.message.content
    again, _ = written_turn(tokenizer, chat_in(body), choice.message, [tokenizer.eos_token])
    if again.strip() != written.strip() or not (choice.message.calls or choice.message.reasoning):
        yield f"The model wrote {written!r}, and the API returned {choice.message}."


def prompt_faults(replies: list[Reply], body: dict[str, Any], tokenizer_source: str, server: Server) -> Iterator[str]:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
    for chat in (chat_in(body), next_chat(body, replies[0].choices[0].message)):
        reply, right = ask(server, body | chat | {"max_tokens": 1, "stream": False}), render_chat(tokenizer, chat)
        if (reply.prompt_ids or reply.prompt_tokens) not in (right, len(right)):
            served = tokenizer.decode(reply.prompt_ids) if reply.prompt_ids else reply.prompt_tokens
            yield f"The server's prompt is {served!r}, and transformers' is {tokenizer.decode(right)!r}."


def stream_faults(replies: list[Reply], body: dict[str, Any]) -> Iterator[str]:
    whole, *joined = (reply.choices[0] for reply in replies)
    for difference in filter(None, (stream_difference(whole, choice, "messages" in body) for choice in joined)):
        yield f"The whole reply is {whole.message}, and the deltas join to {difference}."


def constraint_faults(replies: list[Reply], body: dict[str, Any]) -> Iterator[str]:
    constraint = constraint_of(body)
    for choice in (choice for reply in replies for choice in reply.choices):
        if constraint and (problem := misfit(*constraint, choice.message.content, choice.finish == "stop")):
            yield f"The API returned {choice.message.content!r}: {problem}."


def narrowness_faults(replies: list[Reply], valid: str, forms: list[list[int]]) -> Iterator[str]:
    if not any(reply.choices[0].token_ids in forms for reply in replies):
        yield f"{valid!r} is valid, and the grammar made {replies[0].choices[0].message} of it."


def parameter_faults(replies: list[Reply], body: dict[str, Any]) -> Iterator[str]:
    for reply in replies:
        for name, fault in (pair for choice in reply.choices for pair in ignored_by(body, choice, reply)):
            yield f"The server ignores {name}: {fault}."


def choices_faults(replies: list[Reply], body: dict[str, Any]) -> Iterator[str]:
    if (count := len({choice.message for choice in replies[0].choices})) < body["n"]:
        yield f"n is {body['n']}, and there are {count} different choices."


def seed_faults(replies: list[Reply], seeds: list[int]) -> Iterator[str]:
    texts = [reply.choices[0].message.content for reply in replies]
    if not len(set(texts)) == len(set(seeds)) == len(set(zip(seeds, texts, strict=True))):
        yield f"The seeds {seeds} gave {texts}."


def sampler_faults(
    replies: list[Reply], body: dict[str, Any], healthy: list[Sampler], source: str, dtype: str
) -> Iterator[str]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = render_chat(tokenizer, chat_in(body)) if "messages" in body else body["prompt"]
    prompt = tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
    models = [load(source, torch.float32), load(source, getattr(torch, dtype))]
    draws: list[Draw] = []
    for choice in (choice for reply in replies for choice in reply.choices):
        tokens = choice.token_ids or [step.token for step in choice.logprobs if step.token is not None]
        if not tokens:
            raise ValueError("the server does not show its token ids")
        with torch.no_grad():
            rows = [model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float() for model in models]
        draws += draws_in(Generation(prompt, tokens, choice.logprobs), rows[0], rows[1], 2**-8)
    if not any(fit(sampler, draws).holds for sampler in healthy):
        texts = [choice.message.content for reply in replies for choice in reply.choices]
        yield f"{texts} were not drawn with {healthy[0].settings}."
