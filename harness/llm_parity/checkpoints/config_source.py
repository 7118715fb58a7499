"""What transformers needs of a checkpoint in order to build its model."""

from pathlib import Path
from typing import Any, Protocol

from llm_parity.records.pooling import Task

CONFIG = "config.json"


class ConfigSource(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def folder(self) -> Path: ...

    @property
    def config(self) -> dict[str, Any]: ...

    @property
    def task(self) -> Task: ...

    @property
    def trusted(self) -> bool: ...

    @property
    def is_decodable(self) -> bool:
        """It is quantised in a way that the harness decodes itself."""
