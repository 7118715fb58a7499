"""The texts and chats that the engine is asked to tokenise."""

from llm_parity.records.case import Prompt
from llm_parity.records.trace import TextQuery
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.chats import default_chats
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS, TOKENIZER_PROBES

_ADDED_IN_ONE_TEXT = 64


def text_query_for(
    prompts: tuple[Prompt, ...], tokenizer: ReferenceTokenizer, room: int, with_tools: bool
) -> TextQuery:
    """Return every prompt and every added token, in texts that are shorter than `room` tokens."""
    prompts = prompts or DEFAULT_PROMPTS
    texts = [*(prompt.prompt for prompt in prompts if prompt.prompt), *TOKENIZER_PROBES]
    texts += _joined(list(tokenizer.added_tokens.values()), max(1, min(_ADDED_IN_ONE_TEXT, room // 8)))
    chats = [prompt for prompt in prompts if prompt.messages]
    chats += [chat for chat, _ in default_chats(tokenizer, with_tools) if chat not in chats]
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
