"""The text on which a quantised model is held against its original."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

_PASSAGES = Path(__file__).with_name("passages.txt")
_LONGEST = 256


def sample_texts(
    prompts: Iterable[Sequence[int]], encode: Callable[[str], list[int]], count: int, context: int
) -> list[list[int]]:
    """Return texts, enough for `count` tokens to be predicted: the prompts first, and then passages of our own."""
    passages = map(encode, _PASSAGES.read_text("utf-8").split("\n---\n"))
    texts = []
    for tokens in dict.fromkeys(tuple(text[: min(_LONGEST, context)]) for text in (*prompts, *passages)):
        if count > 0 and len(tokens) > 1:
            texts.append(list(tokens[: count + 1]))
            count -= len(texts[-1]) - 1
    return texts
