"""From a file to its entries: texts, or records with keys. Each comes with its place, for messages."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_parity.errors import InputError, describe
from llm_parity.records.finding import listing
from llm_parity.system.files import read_text
from llm_parity.workloads.prompt_records import PROMPT_KEYS

LIMIT_MB, MOST_PROMPTS = 32, 10_000
_YAML_LIMIT_MB = 2  # Parsing it takes some hundred times its size.
_MOST_BRACKETS = 2_000_000  # Each becomes an object of some hundred bytes.
_STARTS_WITH_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEADER = re.compile(r'"?\w+"?([,;\t]"?\w+"?)+')
_STATED_SEPARATOR = re.compile(r'(?i)"?sep=([^\w\r\n"])"?\r?\n')
"""Excel's first line."""
Entries = Iterator[tuple[str, Any]]


def entries_in(path: Path) -> Entries:
    name = path.name.lower()
    kind, opener = Path(name.removesuffix(".gz")).suffix, gzip.open if name.endswith(".gz") else open
    if kind in (".parquet", ".pq"):
        return _parquet(path)
    if kind in (".yaml", ".yml"):
        return _listed(_yaml(read_text(path, _YAML_LIMIT_MB, opener), path), path)
    text = read_text(path, LIMIT_MB, opener)
    if stated := _STATED_SEPARATOR.match(text):
        text = "\n" + text[stated.end() :]
    first = next(_lines(text), ("", ""))[1].strip()
    if stated:
        return _table(text, first, path, stated[1])
    if kind in (".csv", ".tsv") or (_HEADER.fullmatch(first) and _names_a_prompt(first, r"[,;\t]")):
        return _table(text, first, path, "\t" if kind == ".tsv" else ",")
    if kind in (".json", ".jsonl", ".ndjson") or _STARTS_WITH_RECORD.match(text) or first == "[":
        return _json(text, path)
    if first.startswith('["') and isinstance(whole := _parsed(text, path), list):
        return _listed(whole, path)
    return _lines(text)


def _lines(text: str) -> Entries:
    """Split at line feeds. Not splitlines: a prompt may hold U+2028 or a form feed."""
    for number, match in enumerate(re.finditer(r"^.*$", text, re.MULTILINE), 1):
        if line := match[0].lstrip("\ufeff") if match[0].strip() else "":
            yield f"line {number}", line


def _parsed(text: str, path: Path) -> Any:
    """Return None where it is not one JSON value."""
    if text.count("[") + text.count("{") > _MOST_BRACKETS:
        raise InputError(f"{path} has far more lists and objects than {MOST_PROMPTS:,} prompts would. Use a sample.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json(text: str, path: Path) -> Entries:
    if isinstance(whole := _parsed(text, path), (list, dict)):
        yield from _listed(whole, path)
        return
    is_one_value = text.lstrip().startswith(("[", "{\n"))
    for place, line in [("", text)] if is_one_value and not re.match(r"\s*\[.*\]\s*\n\s*\[", text) else _lines(text):
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            place, reason = (
                place or f"line {getattr(error, 'lineno', 1)}",
                getattr(error, "msg", "it is too deep or long"),
            )
            raise InputError(
                f"{path}, {place} is not valid JSON: {reason}. Write one array, or an object on each line."
            ) from None


def _yaml(text: str, path: Path) -> Any:
    import yaml

    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise InputError(f"{path} uses aliases (*name), which can hide a huge file in a small one. Write them out.")
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML ({describe(error, 200)}).") from None
    return documents[0] if len(documents) == 1 else documents


def _listed(whole: Any, path: Path) -> Entries:
    """Read a list of entries; one entry; or a mapping that holds the list."""
    if isinstance(whole, dict) and not {str(key).lower() for key in whole} & {*PROMPT_KEYS, "body"}:
        lists = [key for key, value in whole.items() if isinstance(value, list)]
        if lists and len(whole) > 1:
            keys = listing(map(repr, whole), 12)
            raise InputError(
                f"{path} has the keys {keys}, and it is not clear which count. Keep only the list of prompts."
            )
        whole = whole[lists[0]] if lists else whole
    if isinstance(whole, str):
        raise InputError(f"{path} holds one text, and no list. Begin each prompt with '- ', or save it as .txt.")
    is_chat = isinstance(whole, list) and whole and all(isinstance(item, dict) and "role" in item for item in whole)
    entries = whole if isinstance(whole, list) and not is_chat else [whole]
    return ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))


def _names_a_prompt(header: str, separator: str) -> bool:
    return any(cell.strip('" ').lower() in PROMPT_KEYS for cell in re.split(separator, header))


def _table(text: str, header: str, path: Path, usual: str) -> Entries:
    separator = next((candidate for candidate in (usual, ",", "\t", ";") if _names_a_prompt(header, candidate)), usual)
    csv.field_size_limit(LIMIT_MB * 2**20)
    rows = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    filled = (row for row in rows if any(cell.strip() for cell in row))
    try:
        names = [name.strip() for name in next(filled, [])]
        if names and not {name.lower() for name in names} & {*PROMPT_KEYS}:
            columns = listing(map(repr, names), 12)
            raise InputError(
                f"{path} has the columns {columns}. Its first row must be a header that calls one 'prompt'."
            )
        if len({name.lower() for name in names if name}) < len([name for name in names if name]):
            raise InputError(f"{path} has the columns {listing(names, 12)}, and two have one name. Rename one.")
        for row in filled:
            if any(row[len(names) :]):
                problem = f"has {len(row)} cells, and the header {len(names)}"
                raise InputError(
                    f"{path}, line {rows.line_num} {problem}. Put quotes around a text with {separator!r}."
                )
            yield f"line {rows.line_num}", {name: cell for name, cell in zip(names, row, strict=False) if cell}
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num} cannot be read: {error}. Fix its quotes.") from None


def _parquet(path: Path) -> Entries:
    import pyarrow
    from pyarrow import parquet

    too_large = InputError(f"{path} holds more than the limit of {LIMIT_MB} MB. Use a sample, or fewer columns.")
    try:
        file, size = parquet.ParquetFile(path), 0
        if sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)) > LIMIT_MB * 2**20:
            raise too_large
        # A row at a time, since a value that is stored once may stand in every row.
        for number, batch in enumerate(file.iter_batches(batch_size=1, use_threads=False), 1):
            if (size := size + batch.nbytes) > LIMIT_MB * 2**20:
                raise too_large
            yield f"row {number}", _without_nulls(batch.to_pylist()[0])
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet ({describe(error, 200)}). Check the file.") from None


def _without_nulls(value: Any) -> Any:
    """Drop null values. Parquet gives each record every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
