"""Holds a conversation with the engine, to learn the prompts of its later turns."""

from dataclasses import replace

from llm_parity.engines.protocol import LoadedEngine, TraceRequest
from llm_parity.pipeline.planning.prepare import ReadyCase
from llm_parity.pipeline.planning.sources import require_fit
from llm_parity.records.case import Request
from llm_parity.system import cache


def with_later_turns(ready: ReadyCase, engine: LoadedEngine) -> ReadyCase:
    """The result is a workload like any other, which can be recorded, run again and shrunk."""
    if ready.conversation is None:
        return ready
    conversation, tokenizer = replace(ready.conversation), ready.files.tokenizer
    turns: list[Request] = [ready.workload.requests[0]]
    for planned in ready.workload.requests[1:]:
        with cache.scratch() as folder:
            asked = ready.workload.but(requests=tuple(turns))
            reply = engine.generate(asked, TraceRequest.of_nothing(folder, asked), tokenizer).completions[-1]
        known = [token for token in reply.token_ids if token < tokenizer.size]
        text = tokenizer.decode_after(list(turns[-1].token_ids), known, True) if known else reply.text or ""
        turns.append(planned.but(token_ids=tuple(conversation.next_prompt(text, planned.turn))))
        require_fit([len(turn.token_ids) for turn in turns], planned.max_tokens, ready.context)
    return replace(ready, workload=ready.workload.but(requests=tuple(turns)), conversation=None)
