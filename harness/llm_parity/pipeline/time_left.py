"""Estimates how long a run takes. A guess from the sizes serves until a case has shown this machine's speed."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.pipeline.planning.sources import resolve
from llm_parity.records.case import Case
from llm_parity.system import hardware

if TYPE_CHECKING:
    from llm_parity.pipeline.planning.prepare import PreparedCase

_LOAD_SECONDS, _COMPILE_SECONDS = 15, 60
_PARAMETERS_READ_A_SECOND = 4e7
_WORK_OF_A_CORE, _WORK_OF_A_GPU = 3e9, 1e12
"""Parameters times tokens in a second, for the engine and the references together."""
_MOST_USEFUL_CORES = 16
_WORTH_SAYING = 60
_USUAL_TOKENS = {"plain": 800, "long": 2000, "standard": 3000}


def guess_seconds(prepared: "PreparedCase") -> float:
    from llm_parity.pipeline.planning.material import parameter_count

    deployment = prepared.deployment
    return _seconds(parameter_count(prepared.files.sources.original), deployment.total_tokens, deployment.compiled)


def forecast(cases: list[Case]) -> str:
    """Return what a run would take, from the checkpoints' headers alone."""
    from llm_parity.pipeline.planning.material import parameter_count

    seconds = 0.0
    downloads: dict[Path, int] = {}
    for case in cases:
        sources = resolve(case, download=False)
        downloads |= {checkpoint.folder: sum(checkpoint.remote_sizes.values()) for checkpoint in sources.all}
        tokens = _USUAL_TOKENS.get(case.scenario, _USUAL_TOKENS["plain"])
        seconds += _seconds(parameter_count(sources.original), tokens, case.scenario == "compiled")
    count, size = len(cases), sum(downloads.values())
    weights = f"{size / 1e9:.1f} GB of weights" if size else "no weights"
    return f"{count} case{'s' * (count != 1)}, in roughly {_spoken(seconds)}, with {weights} to download."


def _seconds(parameters: float, tokens: int, is_compiled: bool) -> float:
    speed = _WORK_OF_A_GPU if hardware.gpus() else _WORK_OF_A_CORE * min(os.cpu_count() or 1, _MOST_USEFUL_CORES)
    starting = _LOAD_SECONDS + (_COMPILE_SECONDS if is_compiled else 0)
    return starting + parameters / _PARAMETERS_READ_A_SECOND + parameters * tokens / speed


class TimeLeft:
    def __init__(self, count: int, guesses: list[float] | None) -> None:
        """Without guesses, all cases count alike, and nothing is known until the first has ended."""
        self._weights, self._is_guessed = guesses or [1.0] * count, bool(guesses)
        self._started = time.monotonic()

    def opening(self) -> str | None:
        """Return what to say before a long run."""
        count, seconds = len(self._weights), sum(self._weights)
        if not self._is_guessed or seconds < _WORTH_SAYING:
            return None
        return f"{count} case{'s' * (count > 1)} to run, in about {_spoken(seconds)}"

    def after(self, finished: int) -> str:
        """Return a remark for the line that announces the next case."""
        done, left = sum(self._weights[:finished]), sum(self._weights[finished:])
        seconds = left * (time.monotonic() - self._started) / done if done else 0
        return f" (about {_spoken(seconds)} left)" if seconds >= _WORTH_SAYING / 2 else ""


def _spoken(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 100 else f"{minutes / 60:.1f} h"
