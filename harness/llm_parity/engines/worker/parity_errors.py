"""Tells the worker's own errors from the engine's."""

import os
import traceback

_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__))


class BadArgumentError(Exception):
    pass


class UnsupportedError(NotImplementedError):
    """The engine lacks a feature that the case needs."""


class NotApplicableError(Exception):
    """The engine is built so that this probe cannot apply. The message says how."""


def is_own(error: BaseException) -> bool:
    """Whether it was raised in the worker's code, as when the engine has renamed something that the worker uses."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or isinstance(error, UnsupportedError):
        return False
    return os.path.dirname(os.path.abspath(frames[-1].filename)) == _OWN_FOLDER


def in_words(error: BaseException) -> str:
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"[:1500]
    if not str(error) and error.__traceback__:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text += f"`{frame.line}` in {os.path.basename(frame.filename)}"
    return text
