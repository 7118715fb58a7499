"""The default chats that a model's template takes."""

from llm_parity.errors import InputError
from llm_parity.records.case import Prompt
from llm_parity.workloads.conversation import Tokenizer
from llm_parity.workloads.default_prompts import DEFAULT_CHATS, SYSTEM_CHAT, TOOL_CHAT


def default_chats(tokenizer: Tokenizer, with_tools: bool = True) -> list[tuple[Prompt, tuple[int, ...]]]:
    """Return each with its tokens. Tools count only where the template makes use of them."""
    chats = []
    for chat in (*DEFAULT_CHATS, SYSTEM_CHAT, *([TOOL_CHAT] if with_tools else [])):
        ids = _encoded(tokenizer, chat)
        if ids and not (chat.tools and ids == _encoded(tokenizer, chat.but(tools=()))):
            chats.append((chat, ids))
    return chats


def _encoded(tokenizer: Tokenizer, chat: Prompt) -> tuple[int, ...]:
    try:
        return tuple(tokenizer.encode_chat(list(chat.messages or ()), **chat.chat_options))
    except InputError:
        return ()
