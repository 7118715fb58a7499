"""The history: a folder with one Parquet file for each run. Writers never share a file, and a kill leaves no half."""

from __future__ import annotations

import io
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import TypeAdapter, ValidationError

from llm_parity.errors import InputError, describe
from llm_parity.records.base import require_version
from llm_parity.records.coverage import Level, level_of
from llm_parity.records.finding import Verdict
from llm_parity.records.identity import CaseKey, key_of
from llm_parity.records.report import CaseResult, Report
from llm_parity.records.symptoms import Symptom
from llm_parity.report.plain_text import spreadsheet_cell
from llm_parity.system import cache
from llm_parity.system.files import safe_name, write_whole

if TYPE_CHECKING:
    import pandas
    import pyarrow

SCHEMA = 3
MOST_RUNS = 30


@dataclass(frozen=True)
class Row:
    """One case of one run."""

    run: str
    started: str
    matrix: str
    hardware: str
    case: str
    model: str
    format: str
    dtype: str
    scenario: str
    engine: str
    engine_version: str
    engine_commit: str
    identity: str
    """Equal where the engine's code, plugins and settings, and the checkpoint's files, are all equal."""
    verdict: Verdict
    first_fault: str
    known_fault: str
    checks_run: str
    kl_ratio: float | None
    block_score: float | None
    seconds: float
    level: Level
    positions_asked: float | None
    positions_compared: float | None
    kl: float | None
    token_agreement: float | None
    settings: str
    """This and the next three are the parts of its CaseKey."""
    requests: str
    sources: str
    files: str
    loss_accepted: Literal["yes", "no", ""]
    """Empty in the first version of the format."""
    symptoms: str
    """As JSON. Empty before the third version, which does not tell how a case failed."""

    @property
    def key(self) -> CaseKey:
        return CaseKey(self.case, self.settings, self.requests, self.sources, self.files)


_NUMBERS = ("kl_ratio", "block_score", "seconds", "positions_asked", "positions_compared", "kl", "token_agreement")


_SYMPTOMS = TypeAdapter(list[Symptom])


def row_of(report: Report, case: CaseResult) -> Row:
    engine, key = case.engine, key_of(case)
    return Row(
        report.id,
        report.started,
        report.title,
        case.hardware.kind,
        case.id,
        case.model,
        case.format,
        case.dtype,
        case.scenario,
        engine.name,
        engine.version,
        engine.commit or "",
        cache.digest(engine.model_dump(), [checkpoint.files for checkpoint in case.checkpoints]),
        case.verdict,
        case.first_fault or "",
        case.known_fault or "",
        ",".join(name for name, state in case.checks.items() if state != "not-run"),
        case.metrics.get("kl_ratio"),
        case.metrics.get("block_score"),
        case.seconds,
        case.coverage.level,
        case.coverage.positions_asked,
        case.coverage.positions_compared,
        case.metrics.get("kl"),
        case.metrics.get("token_agreement"),
        key.settings,
        key.requests,
        key.sources,
        key.files,
        "yes" if report.loss_accepted else "no",
        _SYMPTOMS.dump_json([_comparable_symptom(symptom) for symptom in case.symptoms]).decode(),
    )


def _comparable_symptom(symptom: Symptom) -> Symptom:
    """Return it without numbers and paths. Numbers and paths in a message may differ from night to night."""
    words = [word for word in symptom.message.split() if not re.search(r"[\d/]", word)]
    return symptom.but(message=cache.digest(words) if words else "")


def symptoms_in(row: Row) -> list[Symptom]:
    try:
        return _SYMPTOMS.validate_json(row.symptoms or "[]")
    except ValidationError:
        raise InputError(f"The history of the run {row.run} is damaged. Move its file out of the history.") from None


def rows_of(report: Report) -> list[Row]:
    return [row_of(report, case) for case in report.cases]


def append(folder: Path, rows: list[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = [(field.name, "float64" if field.name in _NUMBERS else "string") for field in fields(Row)]
    schema = pyarrow.schema([("schema", "int8"), *columns])
    content = io.BytesIO()
    table = pyarrow.Table.from_pylist([{"schema": SCHEMA, **asdict(row)} for row in rows], schema)
    pyarrow.parquet.write_table(table, content, compression="zstd")
    write_whole(folder / f"{safe_name(rows[0].run)}.parquet", content.getvalue())


def read(folder: Path, last: int | None = None) -> pandas.DataFrame:
    """Read the history. A run's id begins with its time, so the `last` runs are found without opening the others."""
    import pandas
    import pyarrow
    import pyarrow.parquet

    def table_in(path: Path) -> pyarrow.Table:
        try:
            table = pyarrow.parquet.ParquetFile(path).read(use_threads=False)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path} is damaged ({describe(error, 120)}). Move it out of the history.") from None
        version = table["schema"][0].as_py() if "schema" in table.column_names else None
        require_version(version, SCHEMA, path, oldest=1)
        return _with_every_column(table)

    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(table_in, sorted(folder.glob("[!.]*.parquet"))[-(last or 0) :]))
    if not tables:
        return pandas.DataFrame(columns=[field.name for field in fields(Row)])
    tables.sort(key=lambda table: table["started"][0].as_py())
    return pyarrow.concat_tables(tables).drop_columns("schema").combine_chunks().to_pandas()


def _with_every_column(table: pyarrow.Table) -> pyarrow.Table:
    import pyarrow

    if "level" not in table.column_names:
        levels = [level_of(checks.split(",")) for checks in table["checks_run"].to_pylist()]
        table = table.append_column("level", pyarrow.array(levels, "string"))
    for name in (field.name for field in fields(Row) if field.name not in table.column_names):
        unknown = pyarrow.nulls(len(table), "float64") if name in _NUMBERS else pyarrow.array([""] * len(table))
        table = table.append_column(name, unknown)
    return table


def _comparable(frame: pandas.DataFrame, now: list[Row]) -> pandas.DataFrame:
    """Return the runs of the same matrix, on the same hardware, in one of the same dtypes."""
    same = frame[(frame.matrix == now[0].matrix) & (frame.run != now[0].run)]
    same = same[same.hardware.isin({row.hardware for row in now})]
    return same[same.run.isin(same[same.dtype.isin({row.dtype for row in now})].run.unique())]


def comparable_runs(frame: pandas.DataFrame, now: list[Row]) -> list[list[Row]]:
    """Return the latest comparable runs, oldest first."""
    same = _comparable(frame, now)
    return runs_in(same[same.run.isin(same.run.unique()[-MOST_RUNS:])])


def coverage_owed(frame: pandas.DataFrame, now: list[Row]) -> list[Row]:
    """Return all that comparable runs have compared since a loss was last accepted, however long ago that is."""
    same = _comparable(frame, now)
    accepted = same[same.loss_accepted != "no"]
    if not accepted.empty:
        same = same[same.started >= accepted.started.iloc[-1]]
    distinct = same.drop_duplicates(["case", "hardware", "checks_run", "verdict", "loss_accepted"])
    return [row for run in runs_in(distinct) for row in run]


def runs_in(frame: pandas.DataFrame) -> list[list[Row]]:
    plain = frame.astype(object).where(frame.notna(), None)
    return [[Row(**row) for row in group.to_dict("records")] for _, group in plain.groupby("run", sort=False)]


def as_csv(frame: pandas.DataFrame) -> str:
    """Return it as CSV in which no cell can be taken for a formula."""
    texts = [name for name in frame.columns if name not in _NUMBERS]
    safe = {name: frame[name].map({value: spreadsheet_cell(value) for value in frame[name].unique()}) for name in texts}
    return str(frame.assign(**safe).to_csv(index=False))
