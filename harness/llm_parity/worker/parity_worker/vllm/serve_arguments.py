"""Reads a serve command with vLLM's own parser."""

import dataclasses
import json
from importlib import metadata
from typing import Any

from ..command_line import by_destination, parse_with
from ..identity import hash_arguments, identify_vllm, inherited_variables
from ..messages import ServeArguments

_CHECKPOINTS = ("model", "lora_modules")


def read(words: list[str], is_subcommand: bool) -> ServeArguments:
    """`words` are those after `vllm serve`, or after the module's name."""
    variables = inherited_variables()  # Before vLLM sets any of its own.
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    outer = FlexibleArgumentParser()
    parser = ServeSubcommand().subparser_init(outer.add_subparsers())
    chosen, given = (outer, ["serve", *words]) if is_subcommand else (parser, words)
    parsed, expanded = parse_with(chosen, lambda: given)
    flags = by_destination(parser, expanded)
    arguments = {name: _plain(getattr(parsed, name, None), own) for name, own in flags.items()}
    # The module's parser takes a model in front too, and then serves its default all the same.
    arguments["model"] = (is_subcommand and parsed.model_tag) or parsed.model
    flags.pop("model", None)
    named = {name: value for name, value in arguments.items() if name not in _CHECKPOINTS}
    named["config"] = words[words.index("--config") + 1] if "--config" in words else None
    greeting = dataclasses.replace(identify_vllm(), inherited=variables)
    has_command = any(metadata.distributions(name="vllm"))
    return ServeArguments(arguments, flags, greeting, hash_arguments(named), has_command)


def _plain(value: Any, words: list[str]) -> Any:
    """Return a value as JSON has it. A config of vLLM's is left as it was written, without its defaults."""
    if isinstance(value, list):
        return [vars(item) if dataclasses.is_dataclass(item) else item for item in value]
    if dataclasses.is_dataclass(value):
        return json.loads(words[-1].partition("=")[2] if words[-1].startswith("-") else words[-1])
    return value
