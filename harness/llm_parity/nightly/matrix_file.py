"""The keys of a matrix file."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from llm_parity.checkpoints.formats import CHOICES
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.cases import dtype_name
from llm_parity.records.settings_file import OneOrMore, Table, Texts, mistake, one_of
from llm_parity.workloads.scenarios import SCENARIOS

VERSION = 1


def _valid_dtype(name: str) -> str:
    try:
        return dtype_name(name) or "auto"
    except InputError as error:
        raise mistake(str(error), name) from None


def _table_or_list(value: object) -> object:
    if not isinstance(value, (dict, list)):
        raise mistake("engine_arg and engine_env must each be a table or a list.")
    return value


def _name_as_table(key: str) -> BeforeValidator:
    return BeforeValidator(lambda entry: {key: entry} if isinstance(entry, str) else entry)


class _WithPaths(Table):
    paths: ClassVar[tuple[str, ...]]

    def located_in(self, folder: Path) -> dict[str, Any]:
        """Return the keys that the file sets. Paths start from the matrix's own folder."""

        def located(value: str) -> str:
            path = folder / expanduser(value)
            return str(path.absolute()) if value and path.exists() else value

        keys = self.given()
        for key in keys.keys() & self.paths:
            keys[key] = located(keys[key]) if isinstance(keys[key], str) else list(map(located, keys[key]))
        return keys


class ModelEntry(_WithPaths):
    paths = ("model", "base", "reference", "adapter", "prompts")

    model: str | None = None
    name: str | None = None
    revision: str | None = None
    base: str | None = None
    reference: str | None = None
    reference_format: str | None = None
    prompts: str | None = None
    adapter: Texts | None = None
    trust_remote_code: bool = False
    launch: str | None = None
    served_model: str | None = None
    engine_arg: Annotated[Any, AfterValidator(_table_or_list)] = None
    engine_env: Annotated[Any, AfterValidator(_table_or_list)] = None


class EngineEntry(_WithPaths):
    paths = ("engine_python", "git")

    engine: str | None = None
    name: str | None = None
    engine_python: str | None = None
    served_model: str | None = None
    launch: str | None = None
    git: str | None = None
    build: str | None = None
    engine_arg: Annotated[Any, AfterValidator(_table_or_list)] = None
    engine_env: Annotated[Any, AfterValidator(_table_or_list)] = None


class Exclusion(Table):
    model: Texts | None = None
    format: Texts | None = None
    engine: Texts | None = None
    dtype: Texts | None = None
    scenario: Texts | None = None


class SharedOptions(_WithPaths):
    """Options of `parity check` that every case gets."""

    paths = ("prompts",)

    prompts: str | None = None
    max_tokens: int | None = None
    timeout: float | None = None
    require: Texts | None = None
    no_install: bool = False
    reference_device: str | None = None


class MatrixFile(SharedOptions):
    version: int = VERSION
    name: str | None = None
    known_faults: str | None = None
    history: str | None = None
    fail_on: Annotated[str, one_of("fail_on", ("any", "changes"))] = "any"
    bisect_budget: float = 900
    models: OneOrMore[Annotated[ModelEntry, _name_as_table("model")]] = Field(default_factory=list)
    engines: OneOrMore[Annotated[EngineEntry, _name_as_table("engine")]] = Field(default_factory=list)
    formats: OneOrMore[Annotated[str, one_of("format", CHOICES)]] = Field(default=["as-is"], min_length=1)
    dtypes: OneOrMore[Annotated[str, AfterValidator(_valid_dtype)]] = Field(default=["auto"], min_length=1)
    scenarios: OneOrMore[Annotated[str, one_of("scenario", [*SCENARIOS, "all"])]] = Field(default=[], min_length=1)
    """The default depends on the hardware."""
    tensor_parallel: list[PositiveInt] = Field(default=[1], min_length=1)
    exclude: list[Exclusion] = Field(default_factory=list)
