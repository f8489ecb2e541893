"""Opens data files, and says why one cannot be read."""

import bz2
import contextlib
import gzip
import lzma
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tffdp.errors import UsageError

WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
TABLES = (".csv", ".tsv", ".txt", ".data", ".dat", *WORKBOOKS, *PARQUET)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": None}
_LITTER = ("Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS")


def check_limit(name: object, what: str, count: int, most: int) -> None:
    if count > most:
        raise UsageError(f"{name} has {count:,} {what}, and the limit is {most:,}.")


@contextlib.contextmanager
def reading(path: Path, kind: str, most_bytes: int = 2_000_000_000) -> Iterator[None]:
    """Turns the many ways in which a file fails into one message."""
    try:
        check_limit(path, "bytes", path.stat().st_size, most_bytes)
        yield
    except UsageError:
        raise
    except Exception as error:  # zipfile and NumPy alone raise a dozen types on bad bytes
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        if isinstance(error, MemoryError):
            raise UsageError(f"{path} needs more memory than there is, or is damaged.") from None
        raise UsageError(f"{path} is damaged, cut short or not {kind} ({error}).") from None


def visible_in(folder: Path) -> list[Path]:
    """Without hidden files, editors' lock files, and what other programs leave behind."""
    try:
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    return [path for path in paths if path.name[0] not in ".~" and path.name not in _LITTER]


def inner_path(path: Path) -> Path:
    """A compressed file's path without that suffix: a.csv for a.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def suffix_of(path: Path) -> str:
    """Such as ".csv", also for a.CSV.gz."""
    return inner_path(path).suffix.lower()


def unpacking(path: Path) -> Any:
    """Opens a file for its bytes, which may be compressed."""
    if opener := _OPENERS.get(path.suffix.lower(), open):
        return opener(path, "rb")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise UsageError(f"{path.name} holds {len(names):,} files, not one. Unpack it.")
        return archive.open(names[0])


def tables_in(folder: Path) -> list[Path]:
    """A .txt is taken for a note, unless there are several and nothing else."""
    paths = visible_in(folder)
    if len(paths) > 1 and all(suffix_of(path) == ".txt" for path in paths):
        return paths
    return [path for path in paths if suffix_of(path) in {*TABLES} - {".txt"}]


def is_partitioned(folder: Path) -> bool:
    """Whether it is one Parquet table, as `partition_cols` writes it in folders such as site=a."""
    return any(suffix_of(path) in PARQUET for path in folder.glob("*=*/**/*"))
