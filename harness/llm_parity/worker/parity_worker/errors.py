"""Tells the worker's own errors from the engine's."""

import traceback
from pathlib import Path

_OWN_FOLDER = Path(__file__).absolute().parent


class BadArgumentError(Exception):
    pass


class EngineError(Exception):
    """The engine reported a failure, and did not raise it."""


class UnsupportedError(NotImplementedError):
    """The engine lacks a feature that the case needs."""


class NotApplicableError(Exception):
    """The engine is built so that this probe cannot apply. The message says how."""


def is_own(error: BaseException) -> bool:
    """Return whether the worker's code raised it, as when the engine has renamed something that the worker uses."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or isinstance(error, (EngineError, UnsupportedError)):
        return False
    return Path(frames[-1].filename).absolute().is_relative_to(_OWN_FOLDER)


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"[:1500]
    if not str(error) and error.__traceback__:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text += f"`{frame.line}` in {Path(frame.filename).name}"
    return text
