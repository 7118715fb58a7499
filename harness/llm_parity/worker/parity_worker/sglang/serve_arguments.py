"""Reads a serve command with SGLang's own parser."""

import argparse
import dataclasses
from typing import Any

from ..command_line import by_destination, parse_with
from ..identity import hash_arguments, identify_sglang, inherited_variables
from ..messages import ServeArguments

_CHECKPOINTS = ("model", "lora_paths", "lora_modules")


def read(words: list[str], is_subcommand: bool) -> ServeArguments:
    """The model and the adapters get vLLM's names, `model` and `lora_modules`, by which the harness knows them."""
    variables = inherited_variables()  # Before SGLang sets any of its own.
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    given = list(words)
    if is_subcommand:
        parser.add_argument("--model-type")
        given = ["--model-path", *given] if given and not given[0].startswith("-") else given
    parsed, expanded = parse_with(parser, lambda: ConfigArgumentMerger(parser).merge_config_with_args(given))
    flags = by_destination(parser, expanded)
    flags.pop("model_path", None)
    arguments = {name: getattr(parsed, name, None) for name in flags} | {"model": parsed.model_path}
    if parsed.lora_paths:
        arguments["lora_modules"] = list(map(_adapter, parsed.lora_paths))
    named = {name: value for name, value in arguments.items() if name not in _CHECKPOINTS}
    named["config"] = words[words.index("--config") + 1] if "--config" in words else None
    greeting = dataclasses.replace(identify_sglang(), inherited=variables)
    return ServeArguments(arguments, flags, greeting, hash_arguments(named), has_command=True)


def _adapter(entry: Any) -> dict[str, str]:
    if isinstance(entry, dict):
        return {"name": entry["lora_name"], "path": entry["lora_path"]}
    name, _, path = entry.partition("=")
    return {"name": name, "path": path or name}
