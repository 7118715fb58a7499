"""What can be read from any server's command without knowing its parser."""

import os
import re
import shlex
from pathlib import Path

from llm_parity.errors import InputError

LOOPBACK = "127.0.0.1"
EVERY_INTERFACE = ("0.0.0.0", "::", "[::]", "")
_CONTAINERS = ("docker", "podman", "nerdctl")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_HOST_FLAGS, _PUBLISH_FLAGS = ("--host", "--hostname"), ("-p", "--publish")
_MODEL_FLAGS = ("--model", "--model-id", "--model-path")


def words_of(command: str) -> list[str]:
    """Split a command as a shell would. Its lines may be continued with a backslash."""
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", command))
    except ValueError as error:
        raise InputError(f"--launch cannot be read as a command: {error}.") from None
    if not words:
        raise InputError("--launch is empty. Give the command that starts the server.")
    return words


def without_variables(command: str) -> tuple[str, dict[str, str]]:
    """Return the command without the variables that it sets in front, and those."""
    words = words_of(command)
    start = end = int(words[0] == "env")
    while end < len(words) - 1 and _ASSIGNMENT.fullmatch(words[end]):
        end += 1
    pairs = (word.partition("=") for word in words[start:end])
    variables = {name: os.path.expandvars(value) for name, _, value in pairs}
    return shlex.join(words[end:]) if variables else command, variables


def starts_container(words: list[str]) -> bool:
    return any(Path(word).name in _CONTAINERS for word in words[:3])


def _values(words: list[str], flags: tuple[str, ...]) -> dict[int, str]:
    """Return the values of these flags, by the place of the word that has each."""
    joined = {
        at: word.partition("=")[2] for at, word in enumerate(words) if "=" in word and word.partition("=")[0] in flags
    }
    return joined | {at + 1: words[at + 1] for at, word in enumerate(words[:-1]) if word in flags}


def value_of(words: list[str], *flags: str) -> str | None:
    values = _values(words, flags)
    return values[max(values)] if values else None


def model_of(words: list[str]) -> str | None:
    return value_of(words, *_MODEL_FLAGS)


def port_of(words: list[str]) -> int | None:
    """Return the port on this machine. For a container, that is the one which it publishes."""
    published = list(_values(words, _PUBLISH_FLAGS).values()) if starts_container(words) else []
    inner = value_of(words, "--port")
    mappings = [mapping.removesuffix("/tcp").split(":") for mapping in published if ":" in mapping]
    outer = next((parts[-2] for parts in mappings if inner in (None, parts[-1])), inner)
    return int(outer) if outer and outer.isdecimal() and 0 < int(outer) < 2**16 else None


def on_loopback(words: list[str]) -> list[str]:
    """Return the command with loopback wherever it names every interface of this machine."""
    changed = list(words)
    has_own_network = starts_container(words) and value_of(words, "--network", "--net") != "host"
    for at, value in _values(words, _PUBLISH_FLAGS if has_own_network else _HOST_FLAGS).items():
        host, *ports = value.rsplit(":", 2) if value.count(":") > 1 else ["", *value.split(":")]
        if has_own_network and len(ports) == 2 and host in EVERY_INTERFACE:
            changed[at] = words[at].removesuffix(value) + ":".join([LOOPBACK, *ports])
        elif not has_own_network and value in EVERY_INTERFACE:
            changed[at] = words[at].removesuffix(value) + LOOPBACK
    return changed
