"""What the engine is asked: how to load the model, and which texts to tokenise."""

from llm_parity.engines.protocol import Deployment
from llm_parity.pipeline.planning.prepare import ReadyCase
from llm_parity.records.trace import TextQuery
from llm_parity.reference.case_files import has_own_kernels, quantises_inflight
from llm_parity.workloads.default_prompts import DEFAULT_CHATS, DEFAULT_PROMPTS, TOKENIZER_PROBES

_LEAST_LENGTH = 1024  # One length for most workloads, so that they can share an engine.
_ADDED_IN_ONE_TEXT = 64


def deployment_for(ready: ReadyCase, gpus: tuple[str, ...] = ()) -> Deployment:
    case, workload, model = ready.case, ready.workload, ready.files.engine_model
    length = max(_LEAST_LENGTH, 1 << (workload.longest - 1).bit_length())
    return Deployment(
        model=model,
        adapters=ready.files.engine_adapters,
        revision=model.revision if model.is_on_hub else None,
        trust_remote_code=case.trust_remote_code,
        dtype=case.dtype or "bfloat16",
        has_own_kernels=has_own_kernels(case, model),
        quantise_inflight=quantises_inflight(case, model),
        max_length=min(ready.context, length),
        least_length=workload.longest,
        total_tokens=sum(len(request.token_ids) + request.max_tokens for request in workload.requests),
        adapters_at_once=1 if workload.one_adapter_name else workload.adapter_slots or len(workload.adapters) or 1,
        chunk_tokens=workload.chunk_tokens,
        compiled=workload.compiled or case.engine_args.get("enforce_eager") is False,
        arguments=case.engine_args,
        timeout=case.timeout,
        gpus=gpus,
        speculative=workload.speculative,
        before_reload=(ready.earlier_weights, workload) if ready.earlier_weights and workload.reloaded else None,
    )


def text_query_for(ready: ReadyCase) -> TextQuery:
    """Every prompt and every added token, in texts that leave the engine room for one token."""
    prompts, tokenizer = ready.case.prompts or DEFAULT_PROMPTS, ready.files.tokenizer
    room = deployment_for(ready).max_length
    texts = [*(prompt.prompt for prompt in prompts if prompt.prompt), *TOKENIZER_PROBES]
    texts += _joined(list(tokenizer.added_tokens.values()), max(1, min(_ADDED_IN_ONE_TEXT, room // 8)))
    chats = [prompt for prompt in prompts if prompt.messages] or list(DEFAULT_CHATS)
    chats = [
        chat
        for chat in (chats if tokenizer.has_chat_template else ())
        if len(tokenizer.encode_chat(list(chat.messages or ()), **chat.chat_options)) < room
    ]
    return TextQuery(
        [text for text in dict.fromkeys(texts) if len(tokenizer.encode(text)) < room],
        [list(chat.messages or ()) for chat in chats],
        tokenizer.stop_candidates,
        [chat.chat_options for chat in chats],
    )


def _joined(tokens: list[str], count: int) -> list[str]:
    return ["a".join(["", *tokens[start : start + count], ""]) for start in range(0, len(tokens), count)]
