"""Builds the Python environments that engines run in."""

import os
import re
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version

from llm_parity.errors import InputError, SetupError
from llm_parity.system import cache, processes, secrets

CPU_BYTES, GPU_BYTES = 2 * 10**9, 9 * 10**9
_TORCHVISION_ON_CPU = Path(__file__).with_name("torchvision_on_cpu.py")
_INSTALL_SECONDS = 3600


def version_in(spec: str, usual: str) -> Version:
    """Return the version that an --engine value names."""
    name, has_version, version = spec.partition("==")
    try:
        return Version(version if has_version else usual)
    except InvalidVersion:
        raise InputError(f"{version!r} is not a version. Write, for instance, {name.lower()}=={usual}.") from None


def new_environment(folder: Path) -> list[str]:
    """Make one, and return uv's arguments that install into it."""
    uv("venv", "--relocatable", "--python", sys.executable, str(folder))
    return ["pip", "install", "--python", str(folder / "bin" / "python")]


def install_for_cpu(folder: Path, arguments: list[str]) -> None:
    try:
        uv(*arguments)
    except SetupError as error:
        if "torch==" not in str(error):
            raise
        uv(*arguments, "--torch-backend", "cpu")  # The usual index has no CPU build of torch.
    processes.run([str(folder / "bin" / "python"), "-I", str(_TORCHVISION_ON_CPU)], _INSTALL_SECONDS)


def is_own(python: str) -> bool:
    return python.startswith(str(cache.area("engines")))


def with_bytecode(python: str, environment: dict[str, str]) -> dict[str, str]:
    """Let an environment of our own keep its bytecode. Without that, every import takes twice as long."""
    dropped = "PYTHONDONTWRITEBYTECODE" if is_own(python) else None
    return {name: value for name, value in environment.items() if name != dropped}


def uv(*arguments: str, failure: str = "The engine could not be installed", pip_links: bool = True) -> str:
    """Run uv.

    uv does not read pip's settings. pip's folders of wheels may hold a CPU torch, which would win over PyPI's.
    """
    from uv import find_uv_bin

    environment = dict(os.environ)
    if pip_links and "PIP_FIND_LINKS" in environment:
        environment.setdefault("UV_FIND_LINKS", ",".join(environment["PIP_FIND_LINKS"].split()))
    if "PIP_INDEX_URL" in environment:
        environment.setdefault("UV_DEFAULT_INDEX", environment["PIP_INDEX_URL"])
    code, output = processes.run([find_uv_bin(), *arguments], _INSTALL_SECONDS, env=environment, cwd="/")
    if code:
        raise SetupError(f"{failure}: {' '.join(secrets.scrub(output).split())[-700:]}")
    return output


def releases_of(package: str) -> list[Version]:
    """Return those that the package index has for this kind of machine, oldest first."""
    output = uv("tool", "run", "pip", "index", "versions", package, failure="Cannot list the releases")
    listed = re.search(r"Available versions: (.*)", output)
    return sorted(map(Version, listed[1].split(", "))) if listed else []
