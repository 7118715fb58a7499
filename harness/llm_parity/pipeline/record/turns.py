"""Holds a conversation with the engine, to learn the prompts of its later turns."""

from dataclasses import replace

from llm_parity.engines.protocol import Runner
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.planning.sources import require_fit
from llm_parity.records.workload import Request


def with_later_turns(prepared: PreparedCase, runner: Runner) -> PreparedCase:
    """Fill in the later turns' prompts.

    The result is a workload like any other, which can be recorded, run again and shrunk.
    """
    if prepared.conversation is None:
        return prepared
    conversation, tokenizer = replace(prepared.conversation), prepared.files.tokenizer
    turns: list[Request] = [prepared.workload.requests[0]]
    for planned in prepared.workload.requests[1:]:
        reply = runner.generate(prepared.workload.but(requests=tuple(turns)), tokenizer)[-1]
        known = [token for token in reply.token_ids if token < tokenizer.size]
        text = tokenizer.decode_after(list(turns[-1].token_ids), known, True) if known else reply.text or ""
        turns.append(planned.with_prompt(tuple(conversation.next_prompt(text, planned.schedule.turn))))
        require_fit([len(turn.token_ids) for turn in turns], planned.max_tokens, prepared.context)
    return replace(prepared, workload=prepared.workload.but(requests=tuple(turns)), conversation=None)
