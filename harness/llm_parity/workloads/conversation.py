"""A conversation in which each turn's prompt holds the engine's earlier replies."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from llm_parity.records.case import Prompt
from llm_parity.workloads.default_prompts import PASSAGE
from llm_parity.workloads.material import CACHE_BLOCK

_QUESTION = "Who do you think found the cause?"
_FOLLOW_UPS = ("Why do you say that?", "Now put it in other words.")


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...
    def encode(self, text: str, special: bool = True) -> list[int]: ...
    def encode_chat(self, messages: list[dict[str, Any]], **options: Any) -> list[int]: ...


@dataclass
class Conversation:
    tokenizer: Tokenizer
    opening: Prompt | None
    """The user's first prompt."""
    _said: list[dict[str, Any]] = field(default_factory=list)

    def first_prompt(self) -> list[int]:
        """Return the first prompt.

        Prose is put in front until it nearly fills a cache block. The reply then completes it, and so is cached.
        """
        opening = self.opening or Prompt()
        *before, last = opening.messages or [{"role": "user", "content": opening.prompt or _QUESTION}]
        self._said = [*before, last]
        if not isinstance(last.get("content"), str):
            return self._rendered()
        prompt, words = self._rendered(), PASSAGE.split()
        end = (len(prompt) // CACHE_BLOCK + 1) * CACHE_BLOCK
        for count in range(1, len(words)):
            kept, self._said = self._said, [*before, last | {"content": f"{' '.join(words[:count])} {last['content']}"}]
            if len(longer := self._rendered()) >= end:
                self._said = kept
                break
            prompt = longer
        return prompt

    def next_prompt(self, reply: str, turn: int) -> list[int]:
        turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": _FOLLOW_UPS[turn - 1]}]
        self._said = [*self._said, *turns]  # A new list, since a copy of this conversation shares the old one.
        return self._rendered()

    def _rendered(self) -> list[int]:
        if self.tokenizer.has_chat_template:
            return self.tokenizer.encode_chat(self._said, **(self.opening or Prompt()).chat_options)
        lines = [
            f"{said['role']}:{' ' if said['role'] != 'assistant' else ''}{said['content']}\n" for said in self._said
        ]
        return self.tokenizer.encode("".join(lines) + "assistant:")
