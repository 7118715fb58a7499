"""The failures that are reported as a message, never as a traceback."""

from collections.abc import Iterable


class InputError(Exception):
    """The user's input cannot be used. The message names the cause and the way out."""


class UnsuitedError(InputError):
    """The format or scenario is valid, but not for this model, engine or machine."""


class SetupError(Exception):
    """The reference or the engine's environment failed, so there is no judgement."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    near = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {near[0]!r}?" if near else ""


def choose(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the valid name that `name` spells, in any letter case."""
    valid, wanted = list(choices), name.strip().lower()
    if wanted not in valid:
        raise InputError(f"Unknown {kind} {name!r}.{did_you_mean(wanted, valid)} Choose from: {', '.join(valid)}.")
    return wanted


def describe(error: BaseException, limit: int = 600) -> str:
    """Return a library's exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:limit]
