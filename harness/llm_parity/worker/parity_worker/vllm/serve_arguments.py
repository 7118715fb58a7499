"""Reads a serve command with vLLM's own parser."""

import argparse
import dataclasses
import json
import re
from importlib import metadata
from typing import Any
from unittest import mock

from ..errors import BadArgumentError
from ..identity import hash_arguments, identify_vllm, inherited_variables
from ..messages import ServeArguments

_FLAG = re.compile(r"--?[A-Za-z]")
_CHECKPOINTS = ("model", "lora_modules")


def read(words: list[str], is_subcommand: bool) -> ServeArguments:
    """`words` are those after `vllm serve`, or after the module's name."""
    variables = inherited_variables()  # Before vLLM sets any of its own.
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    outer = FlexibleArgumentParser()
    parser = ServeSubcommand().subparser_init(outer.add_subparsers())
    parsed, expanded = _parse(outer, ["serve", *words]) if is_subcommand else _parse(parser, words)
    flags = _by_destination(parser, expanded)
    arguments = {name: _plain(getattr(parsed, name, None), given) for name, given in flags.items()}
    # The module's parser takes a model in front too, and then serves its default all the same.
    arguments["model"] = (is_subcommand and parsed.model_tag) or parsed.model
    flags.pop("model", None)
    named = {name: value for name, value in arguments.items() if name not in _CHECKPOINTS}
    named["config"] = words[words.index("--config") + 1] if "--config" in words else None
    greeting = dataclasses.replace(identify_vllm(), inherited=variables)
    has_command = any(metadata.distributions(name="vllm"))
    return ServeArguments(arguments, flags, greeting, hash_arguments(named), has_command)


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> tuple[Any, list[str]]:
    """Also return the words that vLLM hands to argparse: with the config file's, and with dotted flags joined."""

    def refuse(parser: argparse.ArgumentParser, message: str) -> None:
        raise BadArgumentError(message)

    parse = argparse.ArgumentParser.parse_args
    with (
        mock.patch.object(type(parser), "error", refuse),
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=parse) as spy,
    ):
        try:
            return parser.parse_args(words), list(spy.call_args.args[1])
        except (ValueError, AssertionError, IndexError) as error:
            raise BadArgumentError(str(error)) from None


def _by_destination(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, list[str]]:
    actions, flags, current = parser._option_string_actions, dict[str, list[str]](), list[str]()
    for word in words:
        name = word.partition("=")[0]
        if _FLAG.match(word) and (known := [flag for flag in actions if flag.startswith(name)]):
            action = actions.get(name) or actions[known[0]]
            current = flags.get(action.dest, []) if isinstance(action, argparse._AppendAction) else []
            flags[action.dest] = current
        current.append(word)
    return flags


def _plain(value: Any, words: list[str]) -> Any:
    """Return a value as JSON has it. A config of vLLM's is left as it was written, without its defaults."""
    if isinstance(value, list):
        return [vars(item) if dataclasses.is_dataclass(item) else item for item in value]
    if dataclasses.is_dataclass(value):
        return json.loads(words[-1].partition("=")[2] if words[-1].startswith("-") else words[-1])
    return value
