"""The base of every stored record."""

from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from llm_parity.errors import InputError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, serialize_by_alias=True, protected_namespaces=())

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. It is validated like a new record."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        kept = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(kept | changes)


def stored_only_if_set(default: object) -> Any:
    """Return a field that is stored only where it is set, so that older records keep their form and their digest."""
    return Field(default=default, exclude_if=lambda value: value == default)


AnyRecord = TypeVar("AnyRecord", bound=Record)


def parse(kind: type[AnyRecord], data: dict[str, Any], source: Path | str) -> AnyRecord:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{source}: {place}: {first['msg']}.") from None


def require_version(version: object, supported: int, source: Path, oldest: int | None = None) -> None:
    if version not in range(oldest or supported, supported + 1):
        raise InputError(
            f"{source} has format version {version!r}, and this release reads version {supported}. "
            "If a newer release wrote it, upgrade llm-parity."
        )
