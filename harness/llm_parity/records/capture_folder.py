"""The folder that `parity record` writes: an index, and a folder for each case."""

import hashlib
import json
import shutil
from pathlib import Path

import xxhash
from pydantic import Field

from llm_parity.errors import InputError
from llm_parity.records.base import Record, parse, require_version
from llm_parity.records.capture import SCHEMA, Capture
from llm_parity.system.files import read_json, write_whole

INDEX, CASES, MANIFEST, ADAPTERS = "capture.json", "cases", "case.json", "adapters"
_MANIFEST_LIMIT_MB = 1024
_AGAIN = "Copy the capture again, whole, or record it again."


class Index(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    title: str
    versions: dict[str, str]
    cases: tuple[str, ...] = ()
    """The names of their folders."""
    pending: tuple[str, ...] = ()
    """The ids of cases that were planned, and not recorded."""


def _seal(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()}"


def seals_in(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    return {path.relative_to(folder).as_posix(): _seal(path) for path in paths}


def require_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        ours = "llm-parity" in read_index(folder).versions
    except InputError:
        ours = False
    if not ours:
        raise InputError(f"{folder} exists and is not a capture, so it is left alone. Give --out a new folder.")


def start(folder: Path, index: Index) -> None:
    """Replace an earlier capture. Files that the user put beside it stay."""
    require_replaceable(folder)
    write_index(folder, index)
    shutil.rmtree(folder / CASES, ignore_errors=True)


def write_index(folder: Path, index: Index) -> None:
    write_whole(folder / INDEX, index.model_dump_json(indent=1))


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is not a capture: it has no {INDEX}. Name the folder that `parity record` wrote.")
    data = read_json(folder / INDEX)
    require_version(data.get("schema"), SCHEMA, folder / INDEX, oldest=1)
    return parse(Index, data, folder / INDEX)


def write_case(capture: Capture, place: Path) -> None:
    """Move the capture's files there."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        for path in list(capture.folder.iterdir()) if capture.folder != place else ():
            shutil.move(path, place / path.name)
    except OSError as error:
        raise InputError(f"Cannot write {place}: {error.strerror}. Choose another place.") from None
    # Not by pydantic's writer, which would turn an engine's NaN into null.
    write_whole(place / MANIFEST, json.dumps(capture.model_dump(), default=sorted))


def read_case(folder: Path, name: str) -> Capture:
    """Read a capture, only if every file is as it was recorded."""
    place = folder / CASES / Path(name).name
    try:
        data = read_json(place / MANIFEST, _MANIFEST_LIMIT_MB)
    except InputError:
        raise InputError(f"{place / MANIFEST} is missing, truncated or damaged. {_AGAIN}") from None
    require_version(data.get("schema"), SCHEMA, place / MANIFEST, oldest=1)
    capture = parse(Capture, data, place / MANIFEST).but(folder=place)
    if link := next((path for path in place.rglob("*") if not path.resolve().is_relative_to(place.resolve())), None):
        raise InputError(f"{link} is a link that leads out of the capture. {_AGAIN}")
    seals = seals_in(place)
    for file, seal in capture.files.items():
        if file not in seals:
            raise InputError(f"{place / file} is missing. {_AGAIN}")
        (size, _), (wanted, _, _) = seals[file].split(":"), seal.partition(":")
        if seals[file] != seal:
            problem = "is damaged" if size == wanted else f"is truncated or changed: it has {size} bytes, not {wanted}"
            raise InputError(f"{place / file} {problem}. {_AGAIN}")
    return capture
