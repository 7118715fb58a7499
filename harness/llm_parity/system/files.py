"""Reading the files that people write, and writing files whole."""

import codecs
import fcntl
import gzip
import json
import os
import re
import tomllib
import weakref
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from llm_parity.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit_mb: int, opener: Callable[..., Any] = open) -> str:
    """Return the text, whatever its byte order mark and line ends."""
    try:
        with opener(path, "rb") as file:
            # In pieces, since one read would ask for a buffer as large as the limit.
            data = b"".join(islice(iter(lambda: file.read(2**20), b""), limit_mb + 1))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MB for such a file. Is it the right file?")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not valid {encoding.upper()}. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff")).removesuffix("\x1a")


def read_json(path: Path, limit_mb: int = 64) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, limit_mb))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Fix it, or download or export it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Fix it, or download or export it again.")
    return value


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, limit_mb=1))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def write_whole(path: Path, content: str | bytes) -> None:
    """Write atomically. A reader sees the old file or the new one, also after a kill."""
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}.partial")  # No link can lie in wait for it.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        if partial.exists():
            partial.unlink()


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+=-]+", "_", text).strip("._")[:120] or "unnamed"


class FolderLock:
    """Keeps a second run out of a folder. It leaves no file there, and goes when this process does."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None
        self.release = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise InputError(f"Another run is writing to {folder}. Wait for it, or give another --out.") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.release()
