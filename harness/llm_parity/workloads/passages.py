"""Our own passages: the text on which a quantised model is held against its original, and long prompts."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

_PASSAGES = Path(__file__).with_name("passages.txt")
_LONGEST = 256


def _passages() -> list[str]:
    return _PASSAGES.read_text("utf-8").split("\n---\n")


def prose(count: int) -> str:
    """Return so many words that never fall into a cycle. Each follows the one before it somewhere in the passages.

    Repeated text would hide a wrong window, since a model then finds the same keys and values further back.
    """
    words = [word for passage in _passages() if passage.isascii() for word in passage.split()]
    followers = defaultdict(list)
    for word, following in pairwise([*words, words[0]]):
        followers[word].append(following)
    chosen, generator = words[:1], random.Random(0)
    while len(chosen) < count:
        chosen.append(generator.choice(followers[chosen[-1]]))
    return " ".join(chosen)


def sample_texts(
    prompts: Iterable[Sequence[int]], encode: Callable[[str], list[int]], count: int, context: int
) -> list[list[int]]:
    """Return texts, enough for `count` tokens to be predicted: the prompts first, and then passages of our own."""
    passages = map(encode, _passages())
    texts = []
    for tokens in dict.fromkeys(tuple(text[: min(_LONGEST, context)]) for text in (*prompts, *passages)):
        if count > 0 and len(tokens) > 1:
            texts.append(list(tokens[: count + 1]))
            count -= len(texts[-1]) - 1
    return texts
