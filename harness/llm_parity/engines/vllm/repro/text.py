"""Compares how the two sides tokenise, and where they stop."""

from typing import Any

from vllm import LLM, SamplingParams


def text_faults(llm: LLM, tokenizer: Any, texts: list[str], chats: list[dict[str, Any]], stop_tokens: list[int]) -> int:
    one_token = SamplingParams(max_tokens=1)
    pairs: list[tuple[Any, Any]] = []
    for text in texts:
        pairs.append((llm.generate(text, one_token)[0].prompt_token_ids, tokenizer.encode(text)))
    for chat in chats:
        settings = {"tools": chat.get("tools"), "add_generation_prompt": True, **chat.get("chat_template_kwargs", {})}
        served = llm.get_tokenizer().chat_template and llm.chat(sampling_params=one_token, **chat)[0].prompt_token_ids
        pairs.append((served, tokenizer.apply_chat_template(chat["messages"], return_dict=False, **settings)))
    for token in stop_tokens:
        forced = SamplingParams(max_tokens=2, allowed_token_ids=[token])
        is_known = token < len(llm.get_tokenizer())
        pairs.append((is_known and llm.generate("a", forced)[0].outputs[0].finish_reason, "stop"))
    differing = [(served, right) for served, right in pairs if served != right]
    for served, right in differing:
        print(f"vLLM: {served!r}\ntransformers: {right!r}")
    return len(differing)
