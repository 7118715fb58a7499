"""Searches over a predicate. Nothing here knows what is being tested."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def least(high: int, holds: Callable[[int], bool]) -> int:
    """Return the least number from 1 up for which `holds` is true, given that it is true for `high`.

    Small numbers are tried first: most faults need little, and small trials are quick. Whatever the predicate, the
    result is `high` or a number for which it held.
    """
    low, probe = 0, 1
    while probe < high:
        if holds(probe):
            high = probe
        else:
            low, probe = probe, probe * 4
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def fewest(items: Sequence[Item], holds: Callable[[list[Item]], bool]) -> list[Item]:
    """Return a subset for which `holds` is true, and from which no one item can be dropped. It is never empty."""
    kept, size = list(items), max(1, len(items) // 2)
    while True:
        start, dropped = 0, False
        while start < len(kept):
            rest = kept[:start] + kept[start + size :]
            if rest and holds(rest):
                kept, dropped = rest, True
            else:
                start += size
        if size == 1 and not dropped:
            return kept
        size = max(1, min(size // 2, len(kept) // 2))


def boundary(low: int, high: int, like_low: Callable[[int], bool | None], narrowed: Callable[[int, int], None]) -> None:
    """Narrow down where the answer changes, between two indexes that differ. None means: skip this one.

    `narrowed` hears each better pair, so that a search that is cut short still has a result. In the last pair, all
    that lies between was skipped.
    """
    skipped: set[int] = set()
    while candidates := [index for index in range(low + 1, high) if index not in skipped]:
        middle = candidates[len(candidates) // 2]
        answer = like_low(middle)
        if answer is None:
            skipped.add(middle)
        else:
            low, high = (middle, high) if answer else (low, middle)
            narrowed(low, high)
