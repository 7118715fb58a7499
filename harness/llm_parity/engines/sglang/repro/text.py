"""Compares how the two sides tokenise, and where they stop."""

from typing import Any

from sglang.srt.entrypoints.openai.protocol import TokenizeRequest
from sglang.srt.entrypoints.openai.serving_tokenize import OpenAIServingTokenize


def text_faults(llm: Any, tokenizer: Any, texts: list[str], chats: list[dict[str, Any]], stop_tokens: list[int]) -> int:
    route = OpenAIServingTokenize(llm.tokenizer_manager, llm.template_manager)
    pairs = [(llm.tokenizer_manager.tokenizer.encode(text), tokenizer.encode(text)) for text in texts]
    for chat in chats:
        settings = {"tools": chat.get("tools"), "add_generation_prompt": True, **chat.get("chat_template_kwargs", {})}
        served = llm.loop.run_until_complete(route._tokenize_chat_request(TokenizeRequest(**chat)))
        pairs.append((list(served), tokenizer.apply_chat_template(chat["messages"], return_dict=False, **settings)))
    for token in stop_tokens:
        forced = {"max_new_tokens": 2, "temperature": 0, "logit_bias": {str(token): 100}}
        pairs.append((llm.generate("a", forced)["meta_info"]["finish_reason"]["type"], "stop"))
    differing = [(served, right) for served, right in pairs if served != right]
    for served, right in differing:
        print(f"SGLang: {served!r}\ntransformers: {right!r}")
    return len(differing)
