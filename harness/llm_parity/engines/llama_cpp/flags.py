"""Engine arguments as llama-server's flags. Its own help says how each one is switched on and off."""

import functools
import json
import re
from typing import Any

from llm_parity.engines.config import EngineConfig
from llm_parity.system import processes

_UNQUANTISED_CACHES = ("f16", "f32")


def read_config(arguments: dict[str, Any]) -> EngineConfig:
    cache_types = (arguments.get(name, "f16") for name in ("cache_type_k", "cache_type_v"))
    return EngineConfig(quantised_kv_dtype=next((str(t) for t in cache_types if t not in _UNQUANTISED_CACHES), None))


@functools.cache
def help_of(program: str) -> str:
    return processes.run([program, "--help"], timeout=60)[1]


def flags_for(arguments: dict[str, Any], help_text: str) -> list[str]:
    return [word for name, value in arguments.items() for word in _words(name.replace("_", "-"), value, help_text)]


def _words(name: str, value: Any, help_text: str) -> list[str]:
    flag = f"--{name}"
    if not isinstance(value, bool):
        return [flag, _as_text(value)]
    if re.search(rf"{re.escape(flag)} [\[<{{]on[|,]off", help_text):
        return [flag, "on" if value else "off"]
    if value:
        return [flag]
    opposite = f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"
    # A switch that has no opposite is off unless it is given.
    return [opposite] if re.search(rf"(?<![\w-]){re.escape(opposite)}(?![\w-])", help_text) else []


def _as_text(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list) and not any(isinstance(item, (dict, list)) for item in value):
        return ",".join(map(_as_text, value))
    return value if isinstance(value, str) else json.dumps(value)
