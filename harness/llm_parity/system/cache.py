"""The cache: entries appear whole or not at all, and any number of runs may share it."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from llm_parity.errors import InputError, SetupError
from llm_parity.system.processes import temporary_folder

_PRUNABLE = ("checkpoints", "engines", "layouts", "shipped", "tmp", "trials")
_SEAL = ".seal"
_NEARLY_FULL = 2**24
_held: dict[Path, int] = {}


def area(name: str) -> Path:
    root = Path(os.environ.get("PARITY_CACHE") or user_cache_path("llm-parity")).expanduser().absolute()
    try:
        (root / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {root} as the cache: {error.strerror}. Set PARITY_CACHE to a folder.") from None
    return root / name


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with temporary_folder(area("tmp")) as folder:
        descriptor = _lock(folder, fcntl.LOCK_SH)
        try:
            yield folder
        finally:
            os.close(descriptor)


def entry(kind: str, name: str, build: Callable[[Path], None], sealed: bool = False) -> Path:
    """Return the folder of an entry, built if need be. It is safe from pruning until this process ends.

    A `sealed` one is built again where a file has changed or gone, since an engine would get the blame for that.
    """
    folder = area(kind) / name
    with FileLock(area("locks") / f"{kind}-{name}"):
        if sealed and folder.is_dir() and not _is_whole(folder):
            with scratch() as trash:
                folder.rename(trash / name)
            if folder in _held:
                os.close(_held.pop(folder))
        if not folder.is_dir():
            _build(folder, build, sealed)
        if folder not in _held:
            _held[folder] = _lock(folder, fcntl.LOCK_SH)
        os.utime(folder)
    return folder


def _build(folder: Path, build: Callable[[Path], None], sealed: bool) -> None:
    with scratch() as parent:
        draft = parent / folder.name
        try:
            draft.mkdir()
            build(draft)
            if sealed:
                (draft / _SEAL).write_text(_content(draft))
        except Exception:
            if problem := full_disk():  # Each library has an exception of its own for that.
                raise SetupError(problem) from None
            raise
        draft.rename(folder)


def _content(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if not path.is_dir() and path != folder / _SEAL)
    return digest({path.relative_to(folder).as_posix(): file_sha256(path) for path in files})


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _content(folder).encode()
    except OSError:
        return False


def full_disk() -> str | None:
    """Return what to say, where the cache's disk is full."""
    folder = area("tmp")
    if shutil.disk_usage(folder).free >= _NEARLY_FULL:
        return None
    return f"The disk of {folder.parent} is full. Free some space (`parity cache prune`), or set PARITY_CACHE."


def require_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{purpose} needs {needed / 1e9:.1f} GB, and the disk of {folder} has {free / 1e9:.1f} GB free. "
            "Free some space (`parity cache prune`), or use another disk (PARITY_CACHE)."
        )


def file_sha256(path: Path) -> str:
    """Return the hash. Remembered for as long as the file is untouched, since weights take minutes to hash."""
    stat = path.stat()
    stamp = digest(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = area("hashes") / stamp
    if note.is_file() and len(known := note.read_text()) == 64:
        return known
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > 1 << 24:
        with contextlib.suppress(OSError):  # On a full disk it is only slower.
            note.write_text(sha256)
    return sha256


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    idle_days: float


def entries() -> list[Entry]:
    """List the entries, least recently used first."""
    listed = []
    for path in (path for kind in _PRUNABLE for path in area(kind).iterdir()):
        with contextlib.suppress(FileNotFoundError):  # Another run may remove it meanwhile.
            size = sum(file.lstat().st_size for file in path.rglob("*"))
            listed.append(Entry(path, size, (time.time() - path.stat().st_mtime) / 86400))
    return sorted(listed, key=lambda item: -item.idle_days)


def prune(idle_days: float, keep_bytes: float) -> list[Entry]:
    """Remove what has been idle that long, then the oldest until the rest fits. Entries in use stay."""
    listed, removed = entries(), []
    total = sum(item.size for item in listed)
    for item in listed:
        if item.idle_days < idle_days and total <= keep_bytes:
            continue
        with (
            FileLock(area("locks") / f"{item.path.parent.name}-{item.path.name}"),
            contextlib.suppress(BlockingIOError, FileNotFoundError),
            scratch() as trash,
        ):
            os.close(_lock(item.path, fcntl.LOCK_EX | fcntl.LOCK_NB))
            item.path.rename(trash / "entry")
            total -= item.size
            removed.append(item)
    return removed
