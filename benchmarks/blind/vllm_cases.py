"""The options that vLLM's bugs share."""

from pathlib import Path
from typing import Any

from tests.rigs import python_of

_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent / "vllm_site")}


def plugin_idle(**options: Any) -> dict[str, Any]:
    return options | {"engine_env": _ENVIRONMENT}


def plugin_with(bug: str, **options: Any) -> dict[str, Any]:
    arguments = options.get("engine_arg", {}) | {"additional_config": {"blind": bug}}
    return plugin_idle(**options | {"engine_arg": arguments})


def old_release(version: str, **options: Any) -> dict[str, Any]:
    """Build a release that `--engine vllm==VERSION` cannot install, unless it is in the cache."""
    return options | {"engine_python": python_of(version)}
