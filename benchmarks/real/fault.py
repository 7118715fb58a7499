"""A real fault, and the options that switch it on and off."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent / "site")}


@dataclass(frozen=True, kw_only=True)
class RealFault:
    name: str
    summary: str
    report: str | None
    """None where we found it ourselves."""
    similar_report: str | None = None
    """Of one that we found ourselves: an earlier report of the same symptom."""
    remade: bool = True
    """False where it is live in the pinned release."""
    model: Callable[[], str | Path]
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of `Options` that its user has anyway, without the plugin's switch."""
    hint: dict[str, Any] = field(default_factory=dict)
    """The scenario or the prompts that its report calls for. They serve to confirm it, without the harness."""
    keys: tuple[str, ...] = ()
    """Where it is a misread field of the config: the keys that a right cause may name."""
    module: str | None
    """A pattern for the earliest block at fault, by its name in transformers. None where it lies in no module."""
    confirmed: str = ""
    """How a live fault was confirmed without the harness. confirmed.json has that for the re-made ones."""


def switched_off(fault: RealFault) -> dict[str, Any]:
    """With the plugin idle, so that one import of vLLM serves every case. A live fault is still there."""
    return fault.options | {"engine_env": ENVIRONMENT}


def switched_on(fault: RealFault) -> dict[str, Any]:
    """A live fault needs no switch."""
    options = switched_off(fault)
    if not fault.remade:
        return options
    return options | {"engine_arg": options.get("engine_arg", {}) | {"additional_config": {"remade": fault.name}}}


def issue(number: int) -> str:
    return f"https://github.com/vllm-project/vllm/issues/{number}"


def pull(number: int) -> str:
    return f"https://github.com/vllm-project/vllm/pull/{number}"
