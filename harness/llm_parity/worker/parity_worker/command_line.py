"""Runs an engine's argument parser, and tells which words set what."""

import argparse
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

from .errors import BadArgumentError

_FLAG = re.compile(r"--?[A-Za-z]")


def parse_with(parser: argparse.ArgumentParser, words: Callable[[], list[str]]) -> tuple[Any, list[str]]:
    """Also return the words that reach argparse: with a config file's, and with vLLM's dotted flags joined."""

    def refuse(parser: argparse.ArgumentParser, message: str) -> None:
        raise BadArgumentError(message)

    parse = argparse.ArgumentParser.parse_args
    with (
        mock.patch.object(type(parser), "error", refuse),
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=parse) as spy,
    ):
        try:
            return parser.parse_args(words()), list(spy.call_args.args[1])
        except (ValueError, AssertionError, IndexError) as error:
            raise BadArgumentError(str(error)) from None


def by_destination(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, list[str]]:
    actions, flags, current = parser._option_string_actions, dict[str, list[str]](), list[str]()
    for word in words:
        name = word.partition("=")[0]
        if _FLAG.match(word) and (known := [flag for flag in actions if flag.startswith(name)]):
            action = actions.get(name) or actions[known[0]]
            current = flags.get(action.dest, []) if isinstance(action, argparse._AppendAction) else []
            flags[action.dest] = current
        current.append(word)
    return flags
