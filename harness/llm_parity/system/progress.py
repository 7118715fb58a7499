"""How work tells of its progress. A plain string is a passing step."""

import sys
from collections.abc import Callable

Say = Callable[[str], None]


class Milestone(str):
    """A line that stays, where passing steps are shown only for a moment or not at all."""


class Notice(Milestone):
    """A line that the user must see even where no progress is shown, such as what is being installed."""


def notices_only(text: str) -> None:
    if isinstance(text, Notice):
        print(text, file=sys.stderr)
